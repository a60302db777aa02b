import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.files import read_json
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.formats.remedies import fitted_weights, more_calibration, wider_calibration
from edgeproof.formats.traits import Traits
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.records.manifest import Route

GPU_GROUPS = (32, 64, 128)


def quant_method(folder: Path) -> str:
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    method = (config.get("quantization_config") or {}).get("quant_method")
    if method:
        return str(method)
    raise InputError(f"{folder} is an unquantised checkpoint. Run `edgeproof convert` on it.")


class Awq(Traits):
    name = package = "awq"
    pattern = "model*.safetensors"
    library = "transformers"
    needs = ("compressed-tensors",)

    def warnings(self, recipe: Mapping[str, Any]) -> list[str]:
        group = recipe.get("group_size")
        if group in (None, *GPU_GROUPS):
            return []
        return [
            f"{recipe['name']} has group_size {group}, which vLLM's Marlin and Triton kernels do "
            "not take, so the file may not load on a GPU. Use 32, 64 or 128."
        ]

    def loaded_bytes(self, bits: int) -> float:
        return 2.5  # Unpacked to bf16, beside the file itself.

    def scheme(self, recipe: Recipe, route: Route) -> Scheme:
        four = Layout(bits=4, groups=(int(recipe.group_size or 32),), scale_type="bfloat16")
        eight = Layout(bits=8, groups=(128, 64, 32), scale_type="bfloat16")
        return Scheme(blocks=(four, eight), float_type="bfloat16")

    def weight_files(self, file: Path) -> list[Path]:
        return self.model_files(file.parent)


class AwqGemm(Awq):
    name = "awq-gemm"
    needs = ("gptqmodel",)
    remedies = (fitted_weights, wider_calibration, more_calibration)  # It has one layout.

    def check_installed(self) -> None:
        if sys.platform != "linux" and find_spec("gptqmodel") is None:
            raise InputError(
                "The awq-gemm format needs gptqmodel, which has no wheel for macOS, so edgeproof's "
                "[all] leaves it out. Use the awq recipe, or convert on Linux."
            )
        super().check_installed()

    def loaded_bytes(self, bits: int) -> float:
        return 4

    def scheme(self, recipe: Recipe, route: Route) -> Scheme:
        four = Layout(bits=4, groups=(int(recipe.group_size or 32),), scale_type="float16")
        return Scheme(blocks=(four,), half_activations=True, float_type="bfloat16")

    def claims(self, file: Path) -> bool:
        return quant_method(file.parent) == "awq"
