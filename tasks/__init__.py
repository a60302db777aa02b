"""Thin Prefect tasks."""
