"""Decide what a place holds after a publish or a rollback. Nothing is written here."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from edgeproof.errors import PublishError
from edgeproof.publish.artifact import Artifact, stored_artifacts
from edgeproof.publish.card import CARD
from edgeproof.publish.compose import belong_together, compose, same_source, source_key
from edgeproof.publish.layout import Blob, Index, Release, Stored, Version, Withdrawn
from edgeproof.publish.lineage import check_succession, origin_in
from edgeproof.publish.store import Change, Head, Store
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import MANIFEST

KL_NOISE = 1e-6
"""Two fp32 exports differ by many times their KL, and neither is worse."""
MAX_WITHDRAWN = 40
History = dict[str, tuple[Version, ...]]


class HeldBack(PublishError):
    """The artifact passed, but publishing it would undo a rollback."""

    def __init__(self, message: str, release: str = "", files: str = "") -> None:
        super().__init__(message)
        self.release, self.files = release, files


@dataclass(frozen=True)
class Place:
    """A place as it was when its head was read."""

    store: Store
    head: Head
    artifacts: dict[str, Artifact]
    present: dict[str, str]
    """The SHA-256 that the release's files really have."""

    @classmethod
    def read(cls, store: Store) -> "Place":
        head = store.head()
        if not (version := head.version):
            return cls(store, head, {}, {})
        present = store.digests(head, version.release.files)
        return cls(store, head, stored_artifacts(store, version), present)

    def adding(self, new: list[Artifact], max_regression: float | None, force: bool) -> Change:
        withdrawn = self.head.index.withdrawn if self.head.index else ()
        for artifact in new:
            holds = self._holds_on(artifact)
            withdrawn = tuple(each for each in withdrawn if each not in holds)
            if not force:
                self._check_welcome(artifact, holds)
            if max_regression is not None and (old := self.last_published(artifact.slot)):
                self._check_regression(old, artifact, max_regression)
        artifacts = [*new, *self._companions(new)]
        history = dict(self.head.index.history) if self.head.index else {}
        if version := self.head.version:
            kept = {each.slot: each.blobs[MANIFEST].file for each in artifacts}
            before = {slot: each.blobs[MANIFEST].file for slot, each in self.artifacts.items()}
            displaced = {slot for slot, file in before.items() if kept.get(slot) != file}
            arrived = {slot for slot, file in kept.items() if before.get(slot) != file}
            for slot in displaced | arrived if displaced else ():
                history[slot] = (version, *history.get(slot, ()))[: self.store.depth]
        if not force:
            self._refuse_known_faults(new)
        message = f"Publish {', '.join(each.recipe for each in new)}"
        return self._change(artifacts, history, withdrawn, message)

    def rolled_back(self, slot: str, force: bool = False) -> Change:
        index, live = self.head.index, self.head.version
        if not (index and live and index.history.get(slot)):
            raise PublishError(f"{self.store.location} has no earlier release to roll back to.")
        history = dict(index.history)
        version, history[slot] = history[slot][0], history[slot][1:]
        earlier = stored_artifacts(self.store, version)
        if len(earlier) != len(version.release.recipes):
            raise PublishError(
                f"The earlier release of {self.store.location} has been deleted or damaged. "
                "Publish its artifact again."
            )
        artifacts = [earlier[slot], *self._companions([earlier[slot]])] if slot in earlier else []
        if set(self.artifacts) - {a.slot for a in artifacts} or set(earlier) - set(self.artifacts):
            # That step changed the weights, so the other dtypes go back with this one.
            artifacts = list(earlier.values())
            for other, versions in history.items():
                if other != slot and versions and versions[0].release == version.release:
                    history[other] = versions[1:]
        if not force:
            self._refuse_known_faults(artifacts)
        staying = [each.manifest for each in artifacts]
        leaving = [
            Withdrawn(slot=each.slot, source=source_key(each), version=live)
            for each in self.artifacts.values()
            if each.manifest not in staying
        ]
        withdrawn = (*leaving, *index.withdrawn)[:MAX_WITHDRAWN]
        message = f"Roll back to release {version.release.id}"
        return self._change(artifacts, history, withdrawn, message, version)

    def _refuse_known_faults(self, coming: list[Artifact]) -> None:
        live = [each.manifest for each in self.artifacts.values()]
        for artifact in coming:
            fault = artifact.traits.known_fault(artifact.manifest)
            if fault and artifact.manifest not in live:
                raise PublishError(
                    f"{self.store.location} keeps its release: {artifact.recipe} {fault}. "
                    "Convert the model again, or add --force to make this file live all the same."
                )

    def _holds_on(self, new: Artifact) -> list[Withdrawn]:
        """The rollbacks that it would undo, in its own slot or by bringing its weights back."""
        live, source = self.artifacts.values(), source_key(new)
        if not self.head.index or any(each.manifest == new.manifest for each in live):
            return []
        displaces = any(not same_source(each.manifest.source, new.manifest.source) for each in live)
        held = (each for each in self.head.index.withdrawn if each.source == source)
        return [each for each in held if displaces or each.slot == new.slot]

    def _check_welcome(self, artifact: Artifact, holds: list[Withdrawn]) -> None:
        new, location = artifact.manifest, self.store.location
        for old in self.artifacts.values():
            check_succession(old.manifest, new.name, origin_in(new), new.source, location)
        if holds and (index := self.head.index):
            raise HeldBack(
                f"{location} keeps its release: {holds[0].version.release.id}, made from the same "
                f"version of {new.source.name}, was rolled back. To publish this one all the same, "
                "add --force.",
                index.release.id,
                self.store.release_location(index),
            )

    def _companions(self, new: list[Artifact]) -> list[Artifact]:
        """The published artifacts that are whole and can stay beside these."""
        return [
            old
            for old in self.artifacts.values()
            if all(belong_together(old, each) for each in new)
            and all(
                self.present.get(blob.origin.name) == blob.file.sha256
                for name, blob in old.blobs.items()
                if isinstance(blob.origin, Stored) and name not in new[0].blobs
            )
        ]

    def last_published(self, slot: str) -> Artifact | None:
        """A dtype that new weights have just pushed out still sets the bar for its successor."""
        history = self.head.index.history.get(slot) if self.head.index else None
        if slot in self.artifacts or not history:
            return self.artifacts.get(slot)
        return stored_artifacts(self.store, history[0]).get(slot)

    def _check_regression(self, old: Artifact, new: Artifact, allowed: float) -> None:
        before, after = (a.manifest.metrics.get("kl") for a in (old, new))
        if before is None or (after is not None and after <= before * (1 + allowed) + KL_NOISE):
            return
        raise PublishError(
            f"{self.store.location} keeps its release: the new one's KL is "
            f"{'unknown' if after is None else format(after, '.4g')}, more than {allowed:.0%} "
            f"above the published {before:.4g}. Raise max_regression to publish it."
        )

    def _change(
        self,
        artifacts: list[Artifact],
        history: History,
        withdrawn: tuple[Withdrawn, ...],
        message: str,
        restored: Version | None = None,
    ) -> Change:
        old = self.head.index
        owned = old.owned if old else set()
        # Dtypes keep their order of arrival, so the default one stays the default.
        slots = [*self.artifacts, *(each.slot for each in artifacts)]
        ordered = sorted(artifacts, key=lambda each: slots.index(each.slot))
        if owner_has_card := self._owner_has_card():
            owned.discard(CARD)
        blobs = compose(ordered, self.store, owner_has_card)
        present = self.present | self.store.digests(self.head, blobs.keys() - self.present.keys())
        write = [name for name, blob in blobs.items() if present.get(name) != blob.file.sha256]
        if taken := [n for n in write if n in present and n not in owned]:
            raise PublishError(
                f"{self.store.location} has a different {taken[0]}, which edgeproof did not "
                "write and will not replace. Move it away, or choose another target."
            )
        files = {name: blob.file for name, blob in blobs.items()}
        recipes = {each.slot: each.recipe for each in ordered}
        release = Release(id=fingerprint(files), recipes=recipes, files=files)
        dates = [each.published for each in (old, restored) if each and each.release == release]
        index = Index(
            release=release,
            published=dates[0] if dates else datetime.now(UTC).replace(microsecond=0),
            borrowed=tuple(name for name in blobs if name not in {*owned, *write}),
            history={slot: versions for slot, versions in history.items() if versions},
            withdrawn=withdrawn,
        )
        delete = sorted(name for name in owned - blobs.keys() if name in present)
        edited = [
            name
            for name in (*write, *delete)
            if old and name in present and present[name] != old.release.files[name].sha256
        ]
        blobs = self._from_sound_copies(blobs, artifacts)
        return Change(index, blobs, write, delete, edited, message, ordered)

    def _from_sound_copies(self, blobs: dict[str, Blob], new: list[Artifact]) -> dict[str, Blob]:
        """Take a file that dtypes share from the newcomer: the published one may be damaged."""
        fresh = {blob.file.sha256: blob.origin for blob in new[0].blobs.values()}
        return {
            name: replace(blob, origin=fresh.get(blob.file.sha256, blob.origin))
            for name, blob in blobs.items()
        }

    def _owner_has_card(self) -> bool:
        digest = self.present.get(CARD) or self.store.digests(self.head, [CARD]).get(CARD)
        ours = self.head.index.release.files.get(CARD) if self.head.index else None
        return digest is not None and not (ours and ours.sha256 == digest)
