"""Saved torch.export programs."""
