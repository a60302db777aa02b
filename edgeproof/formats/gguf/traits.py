import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from glob import escape
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.recipe import DEFAULT_MIXTURE, GgufRecipe, Recipe
from edgeproof.formats.gguf.encoder_refusals import refusal_of
from edgeproof.formats.programs import Program
from edgeproof.formats.remedies import half_head
from edgeproof.formats.traits import Traits, with_default_bits
from edgeproof.quantize.inventory import Inventory
from edgeproof.quantize.layout import Scheme
from edgeproof.records.manifest import DIRECT, Manifest, Route

MODELFILE = "Modelfile"
SLOTS = {4: "Q4_0", 8: "Q8_0", 16: "F16"}
"""By a recipe's bits. Published places keep each one's history under these keys."""
SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


OLLAMA = Program(
    name="ollama",
    title="Ollama",
    install="brew install ollama"
    if sys.platform == "darwin"
    else "conda install conda-forge::ollama",
    optional=True,
)


def find_ollama() -> str | None:
    return shutil.which("ollama")


class Gguf(Traits):
    name = package = library = "gguf"
    pattern = "*.gguf"
    needs = ("edgeproof-llama",)
    programs = (OLLAMA,)
    side_files = ()
    serves_chats = True
    has_fallback = True
    named_files = True
    remedies = (*Traits.remedies, half_head)

    def missing_runtimes(self) -> set[str]:
        return set() if find_ollama() else {OLLAMA.name}

    def loaded_bytes(self, bits: int) -> float:
        return 2 if bits == 16 else 1.3  # Layers are repacked, beside the mapped file.

    def fallback_bytes(self, bits: int) -> float:
        return 2 + bits / 8  # Experts as the converter knows them, and the file's tensors.

    def scheme(self, recipe: Recipe, route: Route) -> Scheme:
        from edgeproof.formats.gguf.scheme import scheme_of

        return scheme_of(recipe.of(GgufRecipe))

    def refusal_of_encoder(self, checkpoint: Checkpoint, recipe: Recipe) -> str | None:
        return refusal_of(checkpoint)

    def encoder_scheme(self, recipe: Recipe, family: str) -> Scheme:
        scheme = self.scheme(recipe, DIRECT)

        def default_mb(inventory: Inventory, half_head: bool) -> float:
            tokenizer_mb = scheme.bytes_per_token * inventory.vocabulary / 1e6
            return with_default_bits(inventory, half_head) + tokenizer_mb

        if recipe.of(GgufRecipe).mixture == DEFAULT_MIXTURE:
            scheme = scheme.but(default_mb=default_mb)
        return scheme.but(half_head=False, head_mend=None, pace=None)

    def model_files(self, folder: Path) -> list[Path]:
        """Without vision towers and importance matrices, which repos keep beside their models."""
        files = super().model_files(folder)
        models = [file for file in files if not re.search(r"mmproj|imatrix\.gguf$", file.name)]
        return models or files  # A model's own name may hold those words.

    def weight_files(self, file: Path) -> list[Path]:
        shard = SHARD.search(file.name)
        if not shard:
            return [file]
        return sorted(file.parent.glob(f"{escape(file.name[: shard.start()])}-?????{shard[1]}"))

    def files_read(self, file: Path) -> list[Path]:
        modelfile = file.with_name(MODELFILE)
        return super().files_read(file) + ([modelfile] if modelfile.is_file() else [])

    def variant(self, recipe: Mapping[str, Any]) -> str:
        mixture = recipe.get("mixture", DEFAULT_MIXTURE)
        return SLOTS[recipe["bits"]] if mixture == DEFAULT_MIXTURE else str(mixture)

    def tag(self, manifest: Manifest, files: Iterable[str]) -> str:
        file = next(name for name in files if name.endswith(".gguf"))
        return file.removesuffix(".gguf").removeprefix(f"{manifest.name}-")
