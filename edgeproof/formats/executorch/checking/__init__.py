"""The runtime gate of a `.pte`."""
