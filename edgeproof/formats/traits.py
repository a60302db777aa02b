"""What planning, verifying and publishing know of a format, without importing its runtime."""

from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.recipe import DEFAULT_BITS_PER_WEIGHT, Recipe
from edgeproof.errors import InputError
from edgeproof.formats.programs import Program
from edgeproof.formats.remedies import (
    Remedies,
    fitted_weights,
    more_bits,
    more_calibration,
    wider_calibration,
)
from edgeproof.quantize.inventory import Inventory
from edgeproof.quantize.layout import Scheme
from edgeproof.records.manifest import Manifest, Route

SIDE_FILES = ("*.json", "*.jinja", "*.model", "*.txt", "additional_chat_templates/*")
ADDED_BYTES = 2048


def with_default_bits(inventory: Inventory, half_head: bool) -> float:
    """An encoder's `default_mb`. Its table may be half of it, so that competes for the bits too."""
    weights = sum(matrix.size for matrix in (*inventory.blocks, *inventory.tables))
    return (DEFAULT_BITS_PER_WEIGHT * weights + 32 * inventory.floats) / 8e6


class Traits:
    """The defaults suit a format whose model is one file, alone in its folder."""

    name: str
    package: str
    """Its folder, which also has the card's `usage.md.jinja`."""
    pattern: str
    """How its model files are found in a folder."""
    library: str
    """What the Hub calls the library that loads it."""
    needs: tuple[str, ...] = ()
    """The packages that write and run it. Their versions are part of its stages' keys."""
    side_files: tuple[str, ...] = (
        "config.json",
        "encoding.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "additional_chat_templates/*",
        "model.safetensors.index.json",
    )
    """What an app downloads beside the model's file, where the folder has it."""
    programs: tuple[Program, ...] = ()
    """The programs that its checks run in. One that is missing leaves its checks `not run`."""
    oldest: Mapping[str, str] = {}
    """The oldest runtime that the tests run its files in."""
    remedies: Remedies = (fitted_weights, wider_calibration, more_bits, more_calibration)
    """What may bring a quantised file that fails closer to the original."""
    has_fallback = False
    """Whether it can write a model that has no graph."""
    declares_context = False
    """Whether the context of a file from elsewhere is read from the file."""
    named_files = False
    """Whether its files carry the model's name and licence."""
    serves_chats = False
    """Whether its runtime is a chat server, which takes stop strings and the task's rows."""

    def check_installed(self) -> None:
        for package in self.needs:
            if not any(distributions(name=package)):
                raise InputError(
                    f"The {self.name} format needs {package}. "
                    f"Install edgeproof's [{self.name}] extra."
                )

    def warnings(self, recipe: Mapping[str, Any]) -> list[str]:
        """What is allowed in a recipe of this format, and may keep its file from running."""
        return []

    def known_fault(self, manifest: Manifest) -> str | None:
        """What is wrong with a file that passed, by what was learnt after its checks."""
        return None

    def missing_runtimes(self) -> set[str]:
        """The names of those of its `programs` that this machine lacks or cannot start."""
        return set()

    def needed(self, required: Collection[str], waived: Collection[str]) -> list[Program]:
        """The programs without whose checks a file does not pass. A requirement beats a waiver."""
        return [
            program
            for program in self.programs
            if program.name in required
            or not (program.optional or program.name in waived or program.driver in waived)
        ]

    def loaded_bytes(self, bits: int) -> float:
        """The memory that a weight takes while the file is checked."""
        return bits / 8

    def fallback_bytes(self, bits: int) -> float:
        """The memory that a weight takes, beside the source's, while the fallback route writes."""
        return 4 + 3 * bits / 8  # The model in fp32, and the copies that serialising makes.

    def scheme(self, recipe: Recipe, route: Route) -> Scheme:
        """The layouts that the quantiser may use for a 4-bit or 8-bit recipe."""
        raise NotImplementedError(f"{self.name} files are not quantised.")

    def refusal_of_encoder(self, checkpoint: Checkpoint, recipe: Recipe) -> str | None:
        """Why its runtime cannot serve this embedding model, reranker or classifier, or None."""
        return "it takes only models that write text"

    def encoder_scheme(self, recipe: Recipe, family: str) -> Scheme:
        """As `scheme`, for such a model. `family` is its model type."""
        raise NotImplementedError(f"{self.name} takes no encoders.")

    def claims(self, file: Path) -> bool:
        """Whether a file that matches `pattern` is of this format."""
        return True

    def model_files(self, folder: Path) -> list[Path]:
        return sorted(folder.glob(self.pattern))

    def folder_of(self, file: Path) -> Path:
        """The folder with the config and the tokenizer."""
        return file.parent

    def weight_files(self, file: Path) -> list[Path]:
        """A model file, with its shards or external data."""
        return [file]

    def model_bytes(self, path: Path) -> int:
        """Of a model file, or of the one model in a folder."""
        file = self.model_files(path)[0] if path.is_dir() else path
        return sum(each.stat().st_size for each in self.weight_files(file))

    def download_bytes(self, path: Path) -> int:
        """The same, with all that an app downloads beside it."""
        folder = path if path.is_dir() else self.folder_of(path)
        return self.model_bytes(path) + sum(self._side_sizes(folder).values())

    def room_beside(self, sidecars: Path) -> int:
        """The most bytes that a source's side files take once they are written for this format."""
        sizes = self._side_sizes(sidecars)
        if not sizes:
            return 0
        # Writers add keys to the configs, and may put one template inside another.
        rewritten = sum(size for name, size in sizes.items() if name != "tokenizer.json")
        return sum(sizes.values()) + rewritten + ADDED_BYTES

    def _side_sizes(self, folder: Path) -> dict[str, int]:
        paths = (path for pattern in self.side_files for path in folder.glob(pattern))
        return {path.name: path.stat().st_size for path in paths}

    def files_read(self, file: Path) -> list[Path]:
        """Everything that a runtime may read when it is given this model."""
        beside = (path for pattern in SIDE_FILES for path in self.folder_of(file).glob(pattern))
        return sorted({*self.weight_files(file), *filter(Path.is_file, beside)})

    def variant(self, recipe: Mapping[str, Any]) -> str | None:
        """What tells a recipe's file from the others in a folder, if they can share one."""
        return None

    def tag(self, manifest: Manifest, files: Iterable[str]) -> str | None:
        """The name by which a runtime picks an artifact with these files from such a folder."""
        return self.variant(manifest.recipe)

    def merge_config(self, published: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """The config.json of a folder that variants share."""
        return published
