"""A file in the engine."""
