from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from edgeproof.config.settings import Settings
from edgeproof.formats.traits import Traits
from edgeproof.records.manifest import Manifest

CONSTANTS_CHECK = "its constants outlive loading in ExecuTorch before 1.6"


class ExecutorchKeys(Settings):
    prefill_chunk: int = Field(128, ge=1)
    cache_bits: Literal[8, 32] = 32
    """Of the keys and values that attention keeps."""


class Executorch(Traits):
    name = package = library = "executorch"
    pattern = "*.pte"
    bits = (4, 8, 32)
    needs = ("executorch", "pytorch-tokenizers")
    oldest: Mapping[str, str] = {"executorch": "1.4.0"}
    lowering_keys = ("prefill_chunk", "ring_cache", "cache_bits")
    declares_context = True
    has_fallback = True

    def known_fault(self, manifest: Manifest) -> str | None:
        """That check came with the writer that mended the fault."""
        if any(check.name == CONSTANTS_CHECK for check in manifest.checks):
            return None
        return "is a .pte from edgeproof 0.1.0, which crashes or gives NaN on phones"

    def table_bits(self, bits: int) -> float:
        return 8.5 if bits == 4 else 8.05

    def check_recipe(self, recipe: Mapping[str, Any]) -> None:
        if recipe["head_bits"] == 4 and (recipe["format"], recipe["bits"]) != (self.name, 4):
            raise ValueError("head_bits: 4 is for 4-bit ExecuTorch recipes.")
        if recipe["group_size"] == "row" and recipe["format"] != self.name:
            raise ValueError("group_size: row is for ExecuTorch recipes.")
        if "rotate" in recipe["methods"] and recipe["format"] != self.name:
            raise ValueError("methods: rotate is for ExecuTorch recipes.")
        if recipe["cache_bits"] == 8 and (recipe["format"] != self.name or recipe["bits"] == 32):
            raise ValueError("cache_bits: 8 is for quantised ExecuTorch recipes.")
