"""What a place held when its head was read."""

from dataclasses import dataclass

from edgeproof.publish.artifact import Artifact
from edgeproof.publish.card import CARD
from edgeproof.publish.compose import belong_together
from edgeproof.publish.layout import Stored, Version, Withdrawn
from edgeproof.publish.reading import stored_artifacts
from edgeproof.publish.store import Head, Store

History = dict[str, tuple[Version, ...]]
"""For each slot, the releases to roll back to, newest first."""


@dataclass(frozen=True)
class Snapshot:
    store: Store
    head: Head
    artifacts: dict[str, Artifact]
    """The live ones, by slot."""
    present: dict[str, str]
    """The SHA-256 that the live release's files really have."""

    @classmethod
    def read(cls, store: Store) -> "Snapshot":
        head = store.head()
        if not head.version:
            return cls(store, head, {}, {})
        present = store.digests(head, head.version.release.files)
        return cls(store, head, stored_artifacts(store, head.version), present)

    @property
    def history(self) -> History:
        """A copy."""
        return dict(self.head.index.history) if self.head.index else {}

    @property
    def withdrawn(self) -> tuple[Withdrawn, ...]:
        return self.head.index.withdrawn if self.head.index else ()

    def is_live(self, artifact: Artifact) -> bool:
        return any(each.manifest == artifact.manifest for each in self.artifacts.values())

    def last_published(self, slot: str) -> Artifact | None:
        """The slot's live artifact, or else the one that new weights have pushed out of it."""
        earlier = self.history.get(slot)
        if slot in self.artifacts or not earlier:
            return self.artifacts.get(slot)
        return stored_artifacts(self.store, earlier[0]).get(slot)

    def companions(self, new: list[Artifact]) -> list[Artifact]:
        """The live artifacts that can stay beside these."""
        return [
            old
            for old in self.artifacts.values()
            if all(belong_together(old, each) for each in new) and self._is_whole(old, new[0])
        ]

    def _is_whole(self, old: Artifact, new: Artifact) -> bool:
        """Whether its files are undamaged, but for those that the new one brings too."""
        return all(
            self.present.get(blob.origin.name) == blob.file.sha256
            for name, blob in old.blobs.items()
            if isinstance(blob.origin, Stored) and name not in new.blobs
        )

    def owner_has_card(self) -> bool:
        """Whether the place has a README that is not as we published it."""
        digest = self.present.get(CARD) or self.store.digests(self.head, [CARD]).get(CARD)
        if digest is None:
            return False
        ours = self.head.index.release.files.get(CARD) if self.head.index else None
        return ours is None or ours.sha256 != digest
