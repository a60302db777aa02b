"""Read the artifacts of a local folder or of a release, and refuse one that did not pass."""

import hashlib
import re
from pathlib import Path

from pydantic import ValidationError

from edgeproof.config.recipe import RECIPES
from edgeproof.errors import PublishError
from edgeproof.publish.artifact import Artifact
from edgeproof.publish.card import CARD
from edgeproof.publish.layout import INDEX, Blob, Index, Release, Stored, Version, stays_inside
from edgeproof.publish.proof import gaps
from edgeproof.publish.store import Store, changed
from edgeproof.records.manifest import MANIFEST, File, Manifest, read_manifest
from edgeproof.workspace import Workspace


def local_artifacts(folder: Path, workspace: Workspace) -> list[Artifact]:
    """What a converted or published folder holds. Files that no manifest lists are left out."""
    if not (folder / INDEX).is_file():
        return [_local(folder, None, "", workspace)]
    release = Index.parse((folder / INDEX).read_bytes(), str(folder / INDEX)).release
    return [_local(folder, release, slot, workspace) for slot in release.recipes]


def stored_artifacts(store: Store, version: Version) -> dict[str, Artifact]:
    """The artifacts of a release by slot, less any whose manifest has been damaged."""
    artifacts = {}
    release = version.release
    for slot in release.recipes:
        name = release.stored_as(slot, MANIFEST)
        content = store.read(Stored(version, name))
        if name not in release.files or Blob.of(content).file != release.files[name]:
            continue
        manifest = _passed(content, f"{store.location}/{name}")
        blobs = {MANIFEST: Blob.of(content)}
        for name, file in manifest.files.items():
            blobs[name] = Blob(file, Stored(version, release.stored_as(slot, name)))
        # The owner may have rewritten the card. The model is none the worse for that.
        blobs.pop(CARD, None)
        name = release.stored_as(slot, CARD)
        card = Blob.of(store.read(Stored(version, name)))
        if card.file == release.files.get(name):
            blobs[CARD] = card
        artifacts[slot] = Artifact(manifest, blobs)
    return artifacts


def content_of(blob: Blob, store: Store) -> bytes:
    origin = blob.origin
    if isinstance(origin, bytes):
        return origin
    content = origin.read_bytes() if isinstance(origin, Path) else store.read(origin)
    if hashlib.sha256(content).hexdigest() != blob.file.sha256:
        raise changed(origin if isinstance(origin, Path) else f"{store.location}/{origin.name}")
    return content


def _local(folder: Path, release: Release | None, slot: str, workspace: Workspace) -> Artifact:
    def path_of(name: str) -> Path:
        return folder / (release.stored_as(slot, name) if release else name)

    read_manifest(path_of(MANIFEST).parent)
    content = path_of(MANIFEST).read_bytes()
    manifest = _passed(content, str(path_of(MANIFEST)))
    blobs = {MANIFEST: Blob.of(content)}
    for name, file in manifest.files.items():
        path = path_of(name)
        found = path.is_file() and File(sha256=workspace.digest(path), size=path.stat().st_size)
        if name != CARD and found != file:
            raise changed(path)
        if found:  # The card is its owner's to edit or delete.
            blobs[name] = Blob(found, path)
    gap = next(gaps(manifest, folder), None)
    if gap:
        raise PublishError(f"{path_of(MANIFEST)} says passed, but {gap}. Convert again.")
    return Artifact(manifest, blobs)


def _passed(content: bytes, location: str) -> Manifest:
    try:
        manifest = Manifest.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        _check_names(manifest)
    except ValueError as error:
        fault = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise PublishError(f"{location} is damaged: {fault}. Convert again.") from None
    failed = [check.name for check in manifest.checks if check.status == "failed"]
    if manifest.status != "passed" or failed:
        raise PublishError(
            f"{location} says that the artifact failed its checks, and only one that passed can "
            f"be published: {manifest.reason or ', '.join(failed)}"
        )
    return manifest


def _check_names(manifest: Manifest) -> None:
    """These become paths in the target."""
    recipe = manifest.recipe
    kind = RECIPES.get(str(recipe.get("format")))
    if not kind or recipe.get("bits") not in kind.BITS:
        raise ValueError("its recipe has no known format and bits")
    for name in (manifest.name, recipe.get("name")):
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
            raise ValueError(f"{name!r} cannot be used as a name")
    if not manifest.files or {MANIFEST, INDEX} & set(manifest.files):
        raise ValueError("its list of files is wrong")
    for name in manifest.files:
        stays_inside(name)
