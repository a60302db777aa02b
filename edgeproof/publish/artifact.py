"""An artifact that passed, wherever its files are."""

from dataclasses import dataclass

from edgeproof.formats import FORMATS
from edgeproof.formats.traits import Traits
from edgeproof.publish.layout import Blob
from edgeproof.publish.places import slot_of
from edgeproof.records.manifest import Manifest


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    blobs: dict[str, Blob]
    """Its files, the manifest included."""

    @property
    def recipe(self) -> str:
        return str(self.manifest.recipe["name"])

    @property
    def traits(self) -> Traits:
        return FORMATS[self.manifest.recipe["format"]]

    @property
    def slot(self) -> str:
        return slot_of(self.manifest.recipe)
