"""LiteRT-LM files, written from the graph and checked in the engine."""
