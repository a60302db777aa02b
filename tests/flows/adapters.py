from tests.checkpoint.test_fine_tunes import train


def adapter_without_its_base(root):
    """An adapter whose config names a folder that is gone, and where that base now is."""
    train(root)
    return root / "adapter", (root / "base").rename(root / "moved")
