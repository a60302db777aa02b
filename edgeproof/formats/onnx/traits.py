from collections.abc import Mapping
from glob import escape
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.kind import DECODERS
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.recipe import OnnxRecipe, Recipe
from edgeproof.formats.onnx import folder
from edgeproof.formats.onnx.running.programs import BROWSER, NODE, missing_runtimes
from edgeproof.formats.traits import Traits, with_default_bits
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.records.manifest import DIRECT, Route


class Onnx(Traits):
    name = package = "onnx"
    pattern = "**/*.onnx"
    library = "transformers.js"
    needs = ("onnx", "onnxruntime")
    programs = (NODE, BROWSER)

    def missing_runtimes(self) -> set[str]:
        return missing_runtimes()

    def scheme(self, recipe: Recipe, route: Route) -> Scheme:
        eight = Layout(bits=8, groups=(128, 64, 32, 16), scale_type="float16")
        four = eight.but(bits=4, groups=(int(recipe.group_size or 32),), signed=True)
        layouts = (four, eight) if recipe.mixes_bits else (eight,)
        return Scheme(
            blocks=layouts,
            tables=(eight,),
            other_tables=layouts,
            allocates_other_tables=recipe.bits == 8,
            head_mend="columns",
            bytes_per_node=2400,
        )

    def refusal_of_encoder(self, checkpoint: Checkpoint, recipe: Recipe) -> str | None:
        return "it computes such models only in fp32" if recipe.of(OnnxRecipe).half else None

    def encoder_scheme(self, recipe: Recipe, family: str) -> Scheme:
        """BERT's kin take plain integer products, which are the fastest in Node and in WASM.

        A few tokens of the other families are thousands of times as large as the rest, and need
        MatMulNBits, which rounds each block of each token by itself.
        """
        scheme = self.scheme(recipe, DIRECT)
        rows = Layout(bits=8)
        narrower = scheme.blocks[:-1]
        scheme = scheme.but(
            tables=(*narrower, rows.but(scale_type="float16")),
            fused=False,
            head_mend=None,
            default_mb=with_default_bits,
        )
        if family in (*DECODERS, "modernbert"):
            return scheme
        return scheme.but(
            blocks=(*narrower, rows), smoothed=True, int8_activations=True, one_range=True
        )

    def folder_of(self, file: Path) -> Path:
        return folder.folder_of(file)

    def weight_files(self, file: Path) -> list[Path]:
        self.check_installed()
        from edgeproof.formats.onnx.running.external import external_files

        # A browser fetches these by their names, whether the graph asks for them or not.
        fetched = filter(Path.is_file, file.parent.glob(f"{escape(file.name)}_data*"))
        return sorted({file, *fetched, *external_files(file)})

    def variant(self, recipe: Mapping[str, Any]) -> str:
        return folder.dtype_of(recipe)

    def merge_config(self, published: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        return folder.merge_config(published, new)
