"""From a graph and its weights to the sections of a file."""
