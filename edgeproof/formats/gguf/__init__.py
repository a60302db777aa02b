"""GGUF, for llama.cpp and the apps that are built on it."""
