"""The writes and deletions that make a place hold some artifacts."""

from dataclasses import replace
from datetime import UTC, datetime

from edgeproof.errors import PublishError
from edgeproof.publish.artifact import Artifact
from edgeproof.publish.card import CARD
from edgeproof.publish.compose import compose
from edgeproof.publish.layout import Blob, Index, Release, Version, Withdrawn
from edgeproof.publish.snapshot import History, Snapshot
from edgeproof.publish.store import Change
from edgeproof.records.base import fingerprint


def change_to(
    place: Snapshot,
    artifacts: list[Artifact],
    history: History,
    withdrawn: tuple[Withdrawn, ...],
    message: str,
    restored: Version | None = None,
) -> Change:
    """The first of `artifacts` is the one that arrives. `restored` is where a rollback goes."""
    old = place.head.index
    owned = old.owned if old else set()
    owner_has_card = place.owner_has_card()
    if owner_has_card:
        owned.discard(CARD)

    # Variants keep their order of arrival, so the default one stays the default.
    slots = [*place.artifacts, *(each.slot for each in artifacts)]
    ordered = sorted(artifacts, key=lambda each: slots.index(each.slot))
    blobs = compose(ordered, place.store, owner_has_card)

    unseen = blobs.keys() - place.present.keys()
    present = place.present | place.store.digests(place.head, unseen)
    write = [name for name, blob in blobs.items() if present.get(name) != blob.file.sha256]
    delete = sorted(name for name in owned - blobs.keys() if name in present)
    for name in write:
        if name in present and name not in owned:
            raise PublishError(
                f"{place.store.location} has a different {name}, which edgeproof did not "
                "write and will not replace. Move it away, or choose another target."
            )
    edited = [
        name
        for name in (*write, *delete)
        if old and name in present and present[name] != old.release.files[name].sha256
    ]

    files = {name: blob.file for name, blob in blobs.items()}
    recipes = {each.slot: each.recipe for each in ordered}
    release = Release(id=fingerprint(files), recipes=recipes, files=files)
    index = Index(
        release=release,
        published=_date_of(release, old, restored),
        borrowed=tuple(name for name in blobs if name not in {*owned, *write}),
        history={slot: versions for slot, versions in history.items() if versions},
        withdrawn=withdrawn,
    )
    blobs = _taken_from(artifacts[0], blobs)
    return Change(index, blobs, write, delete, edited, message, ordered)


def _date_of(release: Release, *known: Index | Version | None) -> datetime | None:
    """When it was first published, if it is one of these. Else now."""
    for each in known:
        if each and each.release == release:
            return each.published
    return datetime.now(UTC).replace(microsecond=0)


def _taken_from(arrival: Artifact, blobs: dict[str, Blob]) -> dict[str, Blob]:
    """The blobs, each read from `arrival` if it has the same. The live copy may be damaged."""
    origins = {blob.file.sha256: blob.origin for blob in arrival.blobs.values()}
    return {
        name: replace(blob, origin=origins.get(blob.file.sha256, blob.origin))
        for name, blob in blobs.items()
    }
