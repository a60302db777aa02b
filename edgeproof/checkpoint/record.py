"""A source's files by their digests, and what can be read of it without torch."""

from pathlib import Path
from typing import Any

from edgeproof.checkpoint.files import read_json
from edgeproof.records.base import Record, fingerprint
from edgeproof.records.encoding import Encoding

SYNONYMS = {
    "max_position_embeddings": ("n_positions", "max_seq_len", "max_target_positions"),
    "hidden_size": ("n_embd", "d_model", "dim"),
    "intermediate_size": ("n_inner", "decoder_ffn_dim", "ffn_dim", "hidden_dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "decoder_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "decoder_attention_heads", "num_heads"),
}
"""What older configs call these."""


class Checkpoint(Record):
    name: str
    """The Hub id, or the folder's name. Never a path, since it is published."""
    revision: str | None
    """The Hub commit, or None for a folder."""
    folder: Path
    digests: dict[str, str]
    """SHA-256 of every file that is read."""
    weights: dict[str, int]
    """The weight files and their sizes."""
    adapter_weights: dict[str, int] = {}  # noqa: RUF012
    """Those of an adapter that lies beside this whole model, which may or may not hold it."""
    base: "Checkpoint | None" = None
    """The model that this adapter is merged into."""
    warnings: tuple[str, ...] = ()
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    """What its chat template was given in training, which no file of it records."""
    encoding: Encoding | None = None
    """None for a model that writes text."""

    @property
    def key(self) -> str:
        return fingerprint(self.digests, self.base and self.base.key, self.chat_template_kwargs)

    @property
    def full(self) -> "Checkpoint":
        """The checkpoint that has the architecture and all of the weights."""
        return self.base or self

    @property
    def adapter_beside(self) -> "Checkpoint | None":
        """That adapter, with this model as its base."""
        if not self.adapter_weights:
            return None
        whole = self.but(adapter_weights={})
        return whole.but(weights=self.adapter_weights, base=whole)

    def file(self, name: str) -> Path | None:
        """An adapter's own files take the place of its base's."""
        if name in self.digests:
            return self.folder / name
        return self.base.file(name) if self.base else None

    def json_file(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        return read_json(path) if path else {}

    def text_config(self) -> dict[str, Any]:
        config = self.full.json_file("config.json")
        config |= config.get("text_config") or {}
        usual = {
            key: config[old] for key, names in SYNONYMS.items() for old in names if config.get(old)
        }
        return usual | config
