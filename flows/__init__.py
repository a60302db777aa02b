"""Prefect flows: one job, the matrix of jobs, the deployed pair, and jobs on a cluster."""
