"""A quantised model on disk, a file to a layer, so that no stage holds all of it."""

from collections.abc import Callable, Collection
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized

EMBEDDING = "embedding"
"""The name of the input table, where the head's matrix does not serve for it."""
REMAINDER = "remainder"
"""The name of what a 4-bit head leaves out of its matrix."""
RESCORED = 128
"""How many of its highest logits get that added."""


def _load(path: Path) -> dict[str, Tensor]:
    return {name: tensor.to(torch.get_default_device()) for name, tensor in load_file(path).items()}


class Weights:
    """The source's tensors, overlaid with whatever the quantiser wrote into `folder`."""

    def __init__(self, source: Callable[[str], Tensor], folder: Path) -> None:
        self.source = source
        self.folder = folder

    def tensor(self, name: str) -> Tensor:
        """A parameter in floats: as the quantiser changed it, or else the source's."""
        path = self.folder / f"{name}.float.safetensors"
        return _load(path)["tensor"] if path.exists() else self.source(name)

    def put_tensor(self, name: str, tensor: Tensor) -> None:
        self._save(f"{name}.float", {"tensor": tensor})

    def matrix(self, name: str) -> Quantized | None:
        """A layer's or table's integers, unless it stays in floating point."""
        path = self.folder / f"{name}.integers.safetensors"
        if not path.exists():
            return None
        with safe_open(path, "pt") as file:
            layout = Layout.model_validate_json(file.metadata()["layout"])
        return Quantized(layout=layout, **_load(path))

    def put_matrix(self, name: str, matrix: Quantized) -> None:
        self._save(f"{name}.integers", matrix.tensors(), layout=matrix.layout.model_dump_json())

    def gain(self, name: str) -> Tensor | None:
        """[width], if the layer's matrix takes `rotate(x * gain)` in place of `x`."""
        path = self.folder / f"{name}.gain.safetensors"
        return _load(path)["gain"] if path.exists() else None

    def put_gain(self, name: str, gain: Tensor) -> None:
        self._save(f"{name}.gain", {"gain": gain})

    def head_columns(self) -> list[int]:
        """The head's inputs that go around its integers."""
        path = self.folder / "head.columns.safetensors"
        return _load(path)["columns"].tolist() if path.exists() else []

    def put_head_columns(self, columns: Collection[int]) -> None:
        if columns:
            self._save("head.columns", {"columns": torch.tensor(list(columns))})

    def clear(self, but: Collection[str] = ()) -> None:
        """Remove all that is stored, but for the matrices that are named."""
        for path in self.folder.glob("*.safetensors"):
            if path.stem.rpartition(".")[0] not in but:
                path.unlink()

    def _save(self, stem: str, tensors: dict[str, Tensor], **metadata: str) -> None:
        path = self.folder / f"{stem}.safetensors"
        path.unlink(missing_ok=True)  # A tensor that is still in use may be mapped from it.
        on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        save_file(on_cpu, path, metadata or None)
