"""Resolve, validate and load a source model."""
