"""The registry. A format is a folder with `traits.py`, which needs no torch, and `format.py`."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

from edgeproof.formats.awq.traits import Awq, AwqGemm
from edgeproof.formats.executorch.traits import Executorch
from edgeproof.formats.gguf.traits import Gguf
from edgeproof.formats.litertlm.traits import Litertlm
from edgeproof.formats.onnx.traits import Onnx
from edgeproof.formats.pt2.traits import Pt2
from edgeproof.formats.traits import Traits

if TYPE_CHECKING:
    from edgeproof.formats.encoder_interface import EncoderFormat
    from edgeproof.formats.interface import Format

FORMATS: dict[str, Traits] = {
    each.name: each for each in (Executorch(), Litertlm(), Pt2(), Onnx(), Gguf(), AwqGemm(), Awq())
}
"""A file belongs to the first that claims it."""


def get(name: str) -> "Format":
    return cast("Format", import_module(f"{__name__}.{FORMATS[name].package}.format"))


def get_for_encoders(name: str) -> "EncoderFormat":
    module = import_module(f"{__name__}.{FORMATS[name].package}.encoder.format")
    return cast("EncoderFormat", module)
