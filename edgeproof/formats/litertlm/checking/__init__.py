"""The runtime gate."""
