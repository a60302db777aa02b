"""Record runs in MLflow, each with a report that can be read on its own."""
