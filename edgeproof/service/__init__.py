"""`up` and `deploy`, and the Prefect and MLflow servers of a workspace."""
