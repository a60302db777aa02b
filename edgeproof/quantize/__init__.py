"""Weights in, integers and scales out. Nothing here knows a file format."""
