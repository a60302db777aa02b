"""A `.pte` by the fallback route: `torch.export`, torchao and ExecuTorch's own lowering."""
