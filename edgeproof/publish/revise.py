"""Decide what a place holds after a publish or a rollback. Nothing is written here."""

from edgeproof.errors import PublishError
from edgeproof.publish.artifact import Artifact
from edgeproof.publish.change import change_to
from edgeproof.publish.compose import same_source, source_key
from edgeproof.publish.layout import Withdrawn
from edgeproof.publish.lineage import check_succession, origin_in
from edgeproof.publish.reading import stored_artifacts
from edgeproof.publish.snapshot import History, Snapshot
from edgeproof.publish.store import Change
from edgeproof.records.manifest import MANIFEST

KL_NOISE = 1e-6
"""Two fp32 exports differ by many times their KL, and neither is worse."""
MAX_WITHDRAWN = 40


class HeldBack(PublishError):
    """The artifact passed, but publishing it would undo a rollback."""

    def __init__(self, message: str, release: str = "", files: str = "") -> None:
        super().__init__(message)
        self.release = release
        self.files = files


def adding(
    place: Snapshot, new: list[Artifact], max_regression: float | None, force: bool
) -> Change:
    """The change that publishes these, beside the live variants that belong with them."""
    withdrawn = place.withdrawn
    for artifact in new:
        undone = _rollbacks_undone_by(place, artifact)
        withdrawn = tuple(each for each in withdrawn if each not in undone)
        if not force:
            _refuse_another_model(place, artifact)
            _hold_back(place, artifact, undone)
        if max_regression is not None:
            _refuse_regression(place, artifact, max_regression)
    if not force:
        _refuse_known_faults(place, new)
    artifacts = [*new, *place.companions(new)]
    message = f"Publish {', '.join(each.recipe for each in new)}"
    return change_to(place, artifacts, _history_with(place, artifacts), withdrawn, message)


def rolling_back(place: Snapshot, slot: str, force: bool = False) -> Change:
    """The change that gives a slot its release before the live one."""
    location = place.store.location
    live = place.head.version
    history = place.history
    if not live or not history.get(slot):
        raise PublishError(f"{location} has no earlier release to roll back to.")
    version = history[slot][0]
    history[slot] = history[slot][1:]
    earlier = stored_artifacts(place.store, version)
    if len(earlier) != len(version.release.recipes):
        raise PublishError(
            f"The earlier release of {location} has been deleted or damaged. "
            "Publish its artifact again."
        )

    artifacts = []
    if slot in earlier:
        artifacts = [earlier[slot], *place.companions([earlier[slot]])]
    would_lose = place.artifacts.keys() - {each.slot for each in artifacts}
    was_pushed_out = earlier.keys() - place.artifacts.keys()
    if would_lose or was_pushed_out:
        # The step that is undone changed the weights, so the other variants go back too.
        artifacts = list(earlier.values())
        for other, versions in history.items():
            if other != slot and versions and versions[0].release == version.release:
                history[other] = versions[1:]
    if not force:
        _refuse_known_faults(place, artifacts)

    staying = [each.manifest for each in artifacts]
    leaving = [
        Withdrawn(slot=each.slot, source=source_key(each), version=live)
        for each in place.artifacts.values()
        if each.manifest not in staying
    ]
    withdrawn = (*leaving, *place.withdrawn)[:MAX_WITHDRAWN]
    message = f"Roll back to release {version.release.id}"
    return change_to(place, artifacts, history, withdrawn, message, version)


def _history_with(place: Snapshot, artifacts: list[Artifact]) -> History:
    """The history once these are live. If they displace any, each slot that changes can go back."""
    history = place.history
    before = {slot: each.blobs[MANIFEST].file for slot, each in place.artifacts.items()}
    after = {each.slot: each.blobs[MANIFEST].file for each in artifacts}
    displaced = {slot for slot in before if after.get(slot) != before[slot]}
    arrived = {slot for slot in after if before.get(slot) != after[slot]}
    if place.head.version and displaced:
        for slot in displaced | arrived:
            history[slot] = (place.head.version, *history.get(slot, ()))[: place.store.depth]
    return history


def _rollbacks_undone_by(place: Snapshot, new: Artifact) -> list[Withdrawn]:
    """Those of its own slot, and of any slot if it would bring their weights back."""
    if place.is_live(new):
        return []
    live_sources = (each.manifest.source for each in place.artifacts.values())
    changes_weights = not all(same_source(source, new.manifest.source) for source in live_sources)
    return [
        each
        for each in place.withdrawn
        if each.source == source_key(new) and (changes_weights or each.slot == new.slot)
    ]


def _refuse_another_model(place: Snapshot, artifact: Artifact) -> None:
    new = artifact.manifest
    for old in place.artifacts.values():
        check_succession(old.manifest, new.name, origin_in(new), new.source, place.store.location)


def _hold_back(place: Snapshot, artifact: Artifact, undone: list[Withdrawn]) -> None:
    index = place.head.index
    if undone and index:
        raise HeldBack(
            f"{place.store.location} keeps its release: {undone[0].version.release.id}, made from "
            f"the same version of {artifact.manifest.source.name}, was rolled back. To publish "
            "this one all the same, add --force.",
            index.release.id,
            place.store.release_location(index),
        )


def _refuse_regression(place: Snapshot, new: Artifact, allowed: float) -> None:
    old = place.last_published(new.slot)
    before = old.manifest.distance if old else None
    after = new.manifest.distance
    if before is None:
        return
    if after is not None and after <= before * (1 + allowed) + KL_NOISE:
        return
    figure = "unknown" if after is None else f"{after:.4g}"
    name = "error of cosine" if "cosine" in new.manifest.metrics else "KL"
    raise PublishError(
        f"{place.store.location} keeps its release: the new one's {name} is {figure}, more than "
        f"{allowed:.0%} above the published {before:.4g}. Raise max_regression to publish it."
    )


def _refuse_known_faults(place: Snapshot, coming: list[Artifact]) -> None:
    for artifact in coming:
        fault = artifact.traits.known_fault(artifact.manifest)
        if fault and not place.is_live(artifact):
            raise PublishError(
                f"{place.store.location} keeps its release: {artifact.recipe} {fault}. "
                "Convert the model again, or add --force to make this file live all the same."
            )
