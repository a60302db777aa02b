"""Embedding models, rerankers and classifiers in this format."""
