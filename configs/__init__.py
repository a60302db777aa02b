"""Built-in recipes and example pipelines."""
