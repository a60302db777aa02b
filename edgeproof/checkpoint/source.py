"""Turn a Hub id or a folder into a `Checkpoint`, without torch and without fetching weights."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeproof.checkpoint import hub, validate
from edgeproof.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    VOCABULARY_FILE,
    holds_model,
    is_side_file,
    names_in,
    read_json,
    weight_files,
)
from edgeproof.errors import InputError
from edgeproof.records.base import Record, fingerprint
from edgeproof.text.locations import typed_path
from edgeproof.text.names import folder_name
from edgeproof.workspace import Workspace

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", re.ASCII)
BASE = "`base` (--base on the command line)"
SYNONYMS = {
    "max_position_embeddings": ("n_positions", "max_seq_len", "max_target_positions"),
    "hidden_size": ("n_embd", "d_model"),
    "intermediate_size": ("n_inner", "decoder_ffn_dim", "ffn_dim"),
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
    base: "Checkpoint | None" = None
    """The model that this adapter is merged into."""
    warnings: tuple[str, ...] = ()
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    """What its chat template was given in training, which no file of it records."""

    @property
    def key(self) -> str:
        return fingerprint(self.digests, self.base and self.base.key, self.chat_template_kwargs)

    @property
    def full(self) -> "Checkpoint":
        """The checkpoint that has the architecture and all of the weights."""
        return self.base or self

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


def resolve(model: str, workspace: Workspace, base: str | None = None) -> Checkpoint:
    """`base` takes the place of the model that an adapter's config names."""
    checkpoint = locate(model, workspace, adapter=bool(base))
    if checkpoint.warnings:  # A whole model lies beside an adapter. It may be the adapter's base.
        with suppress(InputError):
            tuned = _with_base(locate(model, workspace, adapter=True), None, workspace)
            if _weight_digests(tuned.full) == _weight_digests(checkpoint):
                checkpoint = tuned
    elif ADAPTER_CONFIG in checkpoint.digests:
        checkpoint = _with_base(checkpoint, base, workspace)
    elif base:
        raise InputError(f"{model} is a whole model, not an adapter. Leave out {BASE}.")
    validate.check_config(checkpoint.name, checkpoint.full.json_file("config.json"))
    if not any(map(VOCABULARY_FILE.fullmatch, checkpoint.digests | checkpoint.full.digests)):
        raise InputError(
            f"{model} has no tokenizer.json, tokenizer.model or vocab.json. "
            "Save the tokenizer beside the weights with tokenizer.save_pretrained()."
        )
    return checkpoint


def download(checkpoint: Checkpoint, workspace: Workspace) -> None:
    """Fetch the weights, and confirm that they are the files that were resolved."""
    if checkpoint.base:
        download(checkpoint.base, workspace)
    if checkpoint.revision:
        absent = [name for name in checkpoint.digests if not (checkpoint.folder / name).exists()]
        hub.fetch(checkpoint.name, checkpoint.revision, absent)
        for name in checkpoint.weights:
            validate.check_weight_file(checkpoint.folder / name)
    confirm_unchanged(checkpoint, workspace)


def confirm_unchanged(checkpoint: Checkpoint, workspace: Workspace) -> None:
    for part in filter(None, (checkpoint, checkpoint.base)):
        for name, digest in part.digests.items():
            path = part.folder / name
            if not path.exists() or workspace.digest(path) != digest:
                raise InputError(
                    f"{part.name}: {name} changed during the run, or its download is damaged. "
                    "Run again when nothing is writing to it."
                )


def locate(model: str, workspace: Workspace, adapter: bool = False) -> Checkpoint:
    """One folder or repo, without a base. `adapter` chooses that over a whole model beside it."""
    path = typed_path(model)
    if path.is_dir():
        return _from_folder(path.absolute(), workspace, adapter)
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{model}: {validate.GGUF_ADVICE}")
    if path.is_file():
        raise InputError(f"{model} is a file. Give the folder that holds config.json.")
    if not HUB_ID.fullmatch(model):
        raise InputError(f"{model!r} is not a folder, nor a Hub id such as owner/name.")
    return _from_hub(model, workspace, adapter)


def _choose(model: str, names: list[str], adapter: bool) -> tuple[list[str], tuple[str, ...]]:
    """Trainers save merged weights into the adapter's folder, and those are then the model."""
    if ADAPTER_CONFIG not in names or not holds_model(names):
        return names, ()
    both = any(name in names for name in ADAPTER_WEIGHTS)
    if both and adapter:
        return names, ()
    warning = (
        f"{model} holds a whole model beside an adapter. The whole model is converted, as the "
        f"merge of the two. To apply the adapter instead, name its base with {BASE}."
    )
    return [name for name in names if name != ADAPTER_CONFIG], (warning,) * both


def _from_folder(folder: Path, workspace: Workspace, adapter: bool) -> Checkpoint:
    names, warnings = _choose(folder_name(folder), names_in(folder), adapter)
    weights = weight_files(str(folder), folder, names)
    for name in weights:
        validate.check_weight_file(folder / name)
    return Checkpoint(
        name=folder_name(folder),
        revision=None,
        folder=folder,
        digests=_digests(folder, [*filter(is_side_file, names), *weights], workspace),
        weights={name: (folder / name).stat().st_size for name in weights},
        warnings=warnings,
    )


def _from_hub(model: str, workspace: Workspace, adapter: bool) -> Checkpoint:
    repo, _, revision = model.partition("@")
    listing = hub.list_files(repo, revision or None)
    names, warnings = _choose(repo, listing.names, adapter)
    side_files = [name for name in names if is_side_file(name)]
    if listing.online:
        hub.fetch(repo, revision or None, side_files, expected=listing.commit)
    folder = hub.snapshot_folder(repo, listing.commit)
    digests, sizes = _digests(folder, side_files, workspace), {}
    for name in weight_files(model, folder, names):
        remote = None if (folder / name).exists() else hub.describe(repo, listing.commit, name)
        digests[name], sizes[name] = remote or (
            workspace.digest(folder / name),
            (folder / name).stat().st_size,
        )
    return Checkpoint(
        name=repo,
        revision=listing.commit,
        folder=folder,
        digests=digests,
        weights=sizes,
        warnings=warnings,
    )


def _digests(folder: Path, names: Collection[str], workspace: Workspace) -> dict[str, str]:
    return {name: workspace.digest(folder / name) for name in sorted(names)}


def _weight_digests(checkpoint: Checkpoint) -> set[str]:
    return {checkpoint.digests[name] for name in checkpoint.weights}


def _with_base(adapter: Checkpoint, base: str | None, workspace: Workspace) -> Checkpoint:
    validate.check_adapter(adapter.name, adapter.json_file(ADAPTER_CONFIG))
    named = base or _base_of(adapter)
    try:
        full = locate(named, workspace)
    except InputError as error:
        another = "" if base else f" Or name another copy of it with {BASE}."
        raise InputError(f"{adapter.name}: its base cannot be used. {error}{another}") from None
    if ADAPTER_CONFIG in full.digests:
        raise InputError(
            f"{adapter.name}: its base, {full.name}, is an adapter too. Merge that first."
        )
    if validate.is_quantised(full.json_file("config.json")):
        plain = re.sub(r"(-unsloth)?-bnb-[48]bit$", "", full.name)
        guess = f" It may be {plain}." if full.revision and plain != full.name else ""
        raise InputError(
            f"{adapter.name}: its base, {full.name}, is quantised, as for QLoRA. Name the "
            f"full-precision model that it was made from with {BASE}.{guess}"
        )
    return adapter.but(base=full)


def _base_of(adapter: Checkpoint) -> str:
    config = adapter.json_file(ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InputError(f"{adapter.name} does not say what its base is. Name it with {BASE}.")
    if adapter.revision is None:
        for folder in (adapter.folder / base, os.path.expanduser(base)):
            if os.path.isdir(folder):
                return str(folder)
    # A Hub repo is somebody else's text: it may not point at a folder on this machine.
    if not HUB_ID.fullmatch(base) or os.path.exists(base):
        raise InputError(
            f"{adapter.name}: its base model, {base}, cannot be found. "
            f"Name its Hub id or folder with {BASE}."
        )
    return f"{base}@{config['revision']}" if config.get("revision") else base
