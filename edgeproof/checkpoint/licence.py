"""A model's licence is what its card says, whatever its architecture."""

from huggingface_hub import ModelCard
from yaml import YAMLError

from edgeproof.checkpoint.source import Checkpoint


def licence_of(checkpoint: Checkpoint) -> str | None:
    if "README.md" not in checkpoint.digests:
        return None
    text = (checkpoint.folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
    try:
        licence = ModelCard(text, ignore_metadata_errors=True).data.get("license")
    except (ValueError, TypeError, YAMLError):
        return None
    licence = licence[0] if isinstance(licence, list) and licence else licence
    return licence.strip().lower() if isinstance(licence, str) else None
