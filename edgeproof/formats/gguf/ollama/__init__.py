"""Ollama, whose templates are in Go's language: the Modelfile, and its checks."""
