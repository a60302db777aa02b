"""Prefect flows: fan out, collect, report."""
