"""A model as a short list of operations, recorded from transformers and written by each format."""
