"""Put one release together from one artifact, or from several variants of one model."""

import json

from edgeproof.checkpoint.files import LEGAL_FILE
from edgeproof.publish.artifact import Artifact, content_of
from edgeproof.publish.card import CARD, overview
from edgeproof.publish.layout import ORIGINALS, Blob
from edgeproof.publish.places import ALONE
from edgeproof.publish.store import Store
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import MANIFEST, REPORT, Source

CONFIG = "config.json"
SHARED = (CARD, CONFIG, MANIFEST)


def belong_together(one: Artifact, other: Artifact) -> bool:
    """Whether they are variants of the same weights, with the same tokenizer."""
    if ALONE in (one.slot, other.slot) or one.slot == other.slot:
        return False
    own = {*one.traits.variant_files, *other.traits.variant_files}
    both = {name for name in (one.blobs.keys() - own) & other.blobs.keys() if not _may_differ(name)}
    return source_key(one) == source_key(other) and all(
        one.blobs[name].file == other.blobs[name].file for name in both
    )


def source_key(artifact: Artifact) -> str:
    """A digest of the weights and tokenizer that it was made from."""
    return fingerprint(_weights(artifact.manifest.source))


def compose(artifacts: list[Artifact], store: Store, owner_has_card: bool) -> dict[str, Blob]:
    """The first artifact is the default dtype, and stands for the folder in `verify` and `chat`."""
    first = artifacts[0]
    blobs = dict(first.blobs)
    if len(artifacts) > 1:
        blobs |= _shared_files(artifacts, store)
    if owner_has_card:
        blobs.pop(CARD, None)
    for artifact in artifacts:
        for name, blob in artifact.blobs.items():
            same = name != CARD and blobs.setdefault(name, blob).file == blob.file
            alone = len(artifacts) == 1 and name in blobs
            if not alone and (name in SHARED or not same):
                blobs[f"{ORIGINALS}/{artifact.recipe}/{name}"] = blob
    return dict(sorted(blobs.items()))


def _shared_files(artifacts: list[Artifact], store: Store) -> dict[str, Blob]:
    merged, *later = (json.loads(content_of(each.blobs[CONFIG], store)) for each in artifacts)
    for artifact, its_own in zip(artifacts[1:], later, strict=True):
        merged = artifact.traits.merge_config(merged, its_own)
    config = json.dumps(merged, indent=2, ensure_ascii=False) + "\n"
    cards = {f"{ORIGINALS}/{each.recipe}/{CARD}": each.manifest for each in artifacts}
    shared = {CONFIG: Blob.of(config.encode()), CARD: Blob.of(overview(cards))}
    manifest = artifacts[0].manifest
    files = manifest.files | {name: blob.file for name, blob in shared.items()}
    text = manifest.but(files=files).model_dump_json(indent=1) + "\n"
    return shared | {MANIFEST: Blob.of(text.encode())}


def _may_differ(name: str) -> bool:
    return name in (*SHARED, REPORT) or LEGAL_FILE.fullmatch(name) is not None


def _weights(source: Source | None) -> list[dict[str, str]]:
    if source is None:
        return []
    digests = {k: v for k, v in source.digests.items() if k == CONFIG or not _may_differ(k)}
    return [digests, *_weights(source.base)]
