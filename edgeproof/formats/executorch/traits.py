from collections.abc import Mapping

from edgeproof.formats.traits import Traits
from edgeproof.records.manifest import Manifest

CONSTANTS_CHECK = "its constants outlive loading in ExecuTorch before 1.6"


class Executorch(Traits):
    name = package = library = "executorch"
    pattern = "*.pte"
    needs = ("executorch", "pytorch-tokenizers")
    oldest: Mapping[str, str] = {"executorch": "1.4.0"}
    declares_context = True
    has_fallback = True

    def known_fault(self, manifest: Manifest) -> str | None:
        """That check came with the writer that mended the fault."""
        if any(check.name == CONSTANTS_CHECK for check in manifest.checks):
            return None
        return "is a .pte from edgeproof 0.1.0, which crashes or gives NaN on phones"

    def table_bits(self, bits: int) -> float:
        return 8.5 if bits == 4 else 8.05
