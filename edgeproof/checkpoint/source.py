"""Turn a Hub id or a folder into a `Checkpoint`, without torch and without fetching weights."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from edgeproof.checkpoint import hub, quantised, tekken, validate
from edgeproof.checkpoint.encoding import encoding_of, warnings_of
from edgeproof.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    VOCABULARY_FILE,
    holds_model,
    is_side_file,
    names_in,
    weight_files,
)
from edgeproof.checkpoint.modalities import dropped_modalities
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.errors import InputError
from edgeproof.text.locations import typed_path
from edgeproof.text.names import folder_name
from edgeproof.workspace import Workspace

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", re.ASCII)
BASE = "`base` (--base on the command line)"


def resolve(model: str, workspace: Workspace, base: str | None = None) -> Checkpoint:
    """`base` takes the place of the model that an adapter's config names."""
    checkpoint = locate(model, workspace, adapter=bool(base))
    if checkpoint.adapter_weights:
        validate.check_adapter(checkpoint.name, checkpoint.json_file(ADAPTER_CONFIG))
        checkpoint = _if_copy_of_base(checkpoint, model, workspace)
    elif ADAPTER_CONFIG in checkpoint.digests:
        checkpoint = _with_base(checkpoint, base, workspace)
    elif base:
        raise InputError(f"{model} is a whole model, not an adapter. Leave out {BASE}.")
    if not checkpoint.base and _is_quantised(checkpoint):
        raise InputError(f"{checkpoint.name} {quantised.ADVICE}")
    config = checkpoint.full.json_file("config.json")
    validate.check_has_type(checkpoint.name, config)
    encoding = encoding_of(checkpoint)
    if not encoding:
        validate.check_decoder(checkpoint.name, config)
    _check_tokenizer_files(model, checkpoint)
    if encoding:
        return checkpoint.but(encoding=encoding, warnings=warnings_of(checkpoint, encoding))
    return checkpoint.but(warnings=dropped_modalities(checkpoint.name, config))


def _check_tokenizer_files(model: str, checkpoint: Checkpoint) -> None:
    names = checkpoint.digests | checkpoint.full.digests
    if not any(map(VOCABULARY_FILE.fullmatch, names)):
        raise InputError(
            f"{model} has no tokenizer.json, tokenizer.model or vocab.json. "
            "Save the tokenizer beside the weights with tokenizer.save_pretrained()."
        )
    tekken.check_has_template(model, names, checkpoint.json_file("tokenizer_config.json"))


def _is_quantised(checkpoint: Checkpoint) -> bool:
    return quantised.is_quantised(checkpoint.json_file("config.json"), _tensor_types(checkpoint))


def _tensor_types(checkpoint: Checkpoint) -> Iterator[str]:
    """A pickle has no header to tell them, so its tensors are looked at when it is loaded."""
    for name in checkpoint.weights:
        if not name.endswith(".safetensors"):
            continue
        if checkpoint.revision and not (checkpoint.folder / name).exists():
            yield from hub.tensor_types(checkpoint.name, checkpoint.revision, name)
        else:
            yield from quantised.types_in(checkpoint.folder / name)


def download(checkpoint: Checkpoint, workspace: Workspace) -> None:
    """Fetch the weights, and confirm that they are the files that were resolved."""
    if checkpoint.base:
        download(checkpoint.base, workspace)
    if checkpoint.revision:
        absent = [name for name in checkpoint.digests if not (checkpoint.folder / name).exists()]
        hub.fetch(checkpoint.name, checkpoint.revision, absent)
        for name in checkpoint.weights | checkpoint.adapter_weights:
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


def _weight_files(
    model: str, folder: Path, names: list[str], adapter: bool
) -> tuple[list[str], list[str]]:
    """The weight files to load, and those of an adapter that lies beside a whole model."""
    has_adapter = ADAPTER_CONFIG in names and any(name in names for name in ADAPTER_WEIGHTS)
    if not holds_model(names) or (has_adapter and adapter):
        return weight_files(model, folder, names), []
    whole = weight_files(model, folder, [name for name in names if name != ADAPTER_CONFIG])
    return whole, weight_files(model, folder, names) if has_adapter else []


def _side_files(names: list[str]) -> list[str]:
    """A merge may leave its adapter's config behind, without the weights."""
    left_behind = holds_model(names) and not any(name in names for name in ADAPTER_WEIGHTS)
    ignored = ADAPTER_CONFIG if left_behind else None
    return [name for name in names if is_side_file(name) and name != ignored]


def _from_folder(folder: Path, workspace: Workspace, adapter: bool) -> Checkpoint:
    names = names_in(folder)
    weights, beside = _weight_files(str(folder), folder, names, adapter)
    for name in weights + beside:
        validate.check_weight_file(folder / name)
    return Checkpoint(
        name=folder_name(folder),
        revision=None,
        folder=folder,
        digests=_digests(folder, [*_side_files(names), *weights, *beside], workspace),
        weights={name: (folder / name).stat().st_size for name in weights},
        adapter_weights={name: (folder / name).stat().st_size for name in beside},
    )


def _from_hub(model: str, workspace: Workspace, adapter: bool) -> Checkpoint:
    repo, _, revision = model.partition("@")
    listing = hub.list_files(repo, revision or None)
    side_files = _side_files(listing.names)
    if listing.online:
        hub.fetch(repo, revision or None, side_files, expected=listing.commit)
    folder = hub.snapshot_folder(repo, listing.commit)
    digests = _digests(folder, side_files, workspace)
    sizes = {}
    weights, beside = _weight_files(model, folder, listing.names, adapter)
    for name in weights + beside:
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
        weights={name: sizes[name] for name in weights},
        adapter_weights={name: sizes[name] for name in beside},
    )


def _digests(folder: Path, names: Collection[str], workspace: Workspace) -> dict[str, str]:
    return {name: workspace.digest(folder / name) for name in sorted(names)}


def _weight_digests(checkpoint: Checkpoint) -> set[str]:
    return {checkpoint.digests[name] for name in checkpoint.weights}


def _if_copy_of_base(whole: Checkpoint, model: str, workspace: Workspace) -> Checkpoint:
    """The adapter beside it, if these are its base's very files. Else loading tells what they are.

    A base that is this same folder proves nothing, since a merge may have been saved over it.
    """
    with suppress(InputError):
        tuned = _with_base(locate(model, workspace, adapter=True), None, workspace)
        elsewhere = tuned.full.folder.resolve() != whole.folder.resolve()
        if elsewhere and _weight_digests(tuned.full) == _weight_digests(whole):
            return tuned
    return whole


def _with_base(adapter: Checkpoint, base: str | None, workspace: Workspace) -> Checkpoint:
    validate.check_adapter(adapter.name, adapter.json_file(ADAPTER_CONFIG))
    named = base or _base_of(adapter)
    try:
        full = locate(named, workspace)
    except InputError as error:
        another = "" if base else f" Or name another copy of it with {BASE}."
        raise InputError(f"{adapter.name}: its base cannot be used. {error}{another}") from None
    if ADAPTER_CONFIG in full.digests and not full.adapter_weights:
        raise InputError(
            f"{adapter.name}: its base, {full.name}, is an adapter too. Merge that first."
        )
    if _is_quantised(full):
        plain = re.sub(r"(-unsloth)?-bnb-[48]bit$", "", full.name)
        guess = f" It may be {plain}." if full.revision and plain != full.name else ""
        raise InputError(
            f"{adapter.name}: its base, {full.name}, is quantised, as for QLoRA. Name the "
            f"full-precision model that it was made from with {BASE}.{guess}"
        )
    if {full.digests[name] for name in full.adapter_weights} == _weight_digests(adapter):
        full = full.but(adapter_weights={})  # The one beside it is this adapter.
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
