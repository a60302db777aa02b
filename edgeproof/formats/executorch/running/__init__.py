"""Run a `.pte` and its tokenizer in ExecuTorch's runtime."""
