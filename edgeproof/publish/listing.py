"""What a place has held, as a user is shown it."""

from datetime import datetime
from typing import Literal

from edgeproof.publish.artifact import Artifact
from edgeproof.publish.layout import Version
from edgeproof.publish.reading import stored_artifacts
from edgeproof.publish.store import Store
from edgeproof.records.base import Record

State = Literal["live", "earlier", "held back"]


class Listed(Record):
    """One artifact of one release."""

    location: str
    release: str
    recipe: str
    state: State
    published: datetime | None
    """None if the release did not record it."""
    source: str | None = None
    """None if the release's manifest has been deleted or damaged."""
    revision: str | None = None
    metrics: dict[str, float | int | None] = {}  # noqa: RUF012


def listed(
    location: str, version: Version, slot: str, artifact: Artifact | None, state: State
) -> Listed:
    release = version.release
    row = Listed(
        location=location,
        release=release.id,
        recipe=release.recipes[slot],
        state=state,
        published=version.published,
    )
    if not artifact:
        return row
    source = artifact.manifest.source
    return row.but(source=source.name, revision=source.revision, metrics=artifact.manifest.metrics)


def releases_at(store: Store) -> list[Listed]:
    """For each slot: the live release, those to roll back to, and those that were rolled back."""
    head = store.head()
    index = head.index
    live = head.version
    if not index or not live:
        return []
    rows = []
    held = [each.slot for each in index.withdrawn]
    for slot in dict.fromkeys([*index.release.recipes, *index.history, *held]):
        versions: list[tuple[Version, State]] = [(live, "live")]
        versions += [(version, "earlier") for version in index.history.get(slot, ())]
        versions += [(each.version, "held back") for each in index.withdrawn if each.slot == slot]
        for version, state in versions:
            if slot in version.release.recipes:
                artifact = stored_artifacts(store, version).get(slot)
                rows.append(listed(store.location, version, slot, artifact, state))
    return rows
