"""4-bit checkpoints for transformers and vLLM."""
