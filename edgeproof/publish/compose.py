"""Put one release together from one artifact, or from several variants of one model."""

import json
import re

from edgeproof.checkpoint.files import LEGAL_FILE
from edgeproof.publish.artifact import Artifact
from edgeproof.publish.card import CARD, overview
from edgeproof.publish.layout import Blob
from edgeproof.publish.places import ALONE
from edgeproof.publish.reading import content_of
from edgeproof.publish.store import Store
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import MANIFEST, ORIGINALS, REPORT, File, Source

CONFIG = "config.json"
SHARED = (CARD, CONFIG, MANIFEST)
NOT_ALWAYS_RECORDED = re.compile(
    r"(vocab|tekken|emoji|tokenizer\.[\d.]+)\.json|(merges|vocab)\.txt|bpe\.codes"
    r"|(?!tokenizer\.)[\w.]+\.model|additional_chat_templates/.+"
)
"""The source's files of which manifests from 0.1.0 have no digest."""


def belong_together(one: Artifact, other: Artifact) -> bool:
    """Whether they are variants of one source, with the same ids and prompts.

    The files that we write do not decide, since a later release may spell them otherwise.
    """
    if ALONE in (one.slot, other.slot) or one.slot == other.slot:
        return False
    return (
        same_source(one.manifest.source, other.manifest.source)
        and one.manifest.chat_template_kwargs == other.manifest.chat_template_kwargs
        and _kept_tokens(one) == _kept_tokens(other)
    )


def same_source(one: Source | None, other: Source | None) -> bool:
    if one is None or other is None:
        return one is other
    names = {*one.digests, *other.digests}
    unrecorded = names - (one.digests.keys() & other.digests.keys())
    compared = names - {name for name in unrecorded if NOT_ALWAYS_RECORDED.fullmatch(name)}
    digests = [
        {name: source.digests.get(name) for name in compared if _shapes_the_model(name)}
        for source in (one, other)
    ]
    return digests[0] == digests[1] and same_source(one.base, other.base)


def _kept_tokens(artifact: Artifact) -> File | None:
    """A trimmed vocabulary is not the source's, so only its own file tells which it is."""
    manifest = artifact.manifest
    return manifest.files.get("tokenizer.json") if manifest.metrics.get("vocabulary") else None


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


def _shapes_the_model(name: str) -> bool:
    return name not in (CARD, MANIFEST, REPORT) and not LEGAL_FILE.fullmatch(name)


def _weights(source: Source | None) -> list[dict[str, str]]:
    if source is None:
        return []
    digests = {k: v for k, v in source.digests.items() if _shapes_the_model(k)}
    return [digests, *_weights(source.base)]
