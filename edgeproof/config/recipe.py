"""A recipe says which format to write, and how to quantise for it. Each format has its own keys."""

import os
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Self, TypeVar

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError
from ruamel.yaml import YAML

from edgeproof.config import document
from edgeproof.config.gates import BUDGET_OF_BITS, BUDGETS, Budget, Gates
from edgeproof.config.languages import Languages
from edgeproof.config.settings import (
    AnyCase,
    LocalPath,
    OneOrMany,
    Settings,
    folder_of,
    suggestion,
)
from edgeproof.text.locations import typed_path
from edgeproof.text.names import safe_name

DEFAULT_BITS_PER_WEIGHT = 5.25
DEFAULT_MIXTURE: Final = "Q4_K_M"
FEWEST_TOKENS = 256
Method = Literal["search", "awq", "rotate", "gptq"]
R = TypeVar("R", bound="Recipe")


@cache
def built_in() -> dict[str, dict[str, Any]]:
    """The keys of each recipe that ships, by its name."""
    paths = sorted((files("edgeproof.configs") / "recipes").iterdir(), key=lambda path: path.name)
    return {
        path.name.removesuffix(".yaml"): YAML(typ="safe").load(path.read_text()) for path in paths
    }


class Recipe(Settings):
    """The keys that formats share. Validating one gives the subclass of its format."""

    BITS: ClassVar[tuple[int, ...]] = ()
    """The values of `bits` that its format takes."""
    LOWERING_KEYS: ClassVar[tuple[str, ...]] = ()
    """Its keys that shape the file and not the integers."""

    name: Annotated[str, AnyCase] = Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,63}$")
    description: str = ""
    format: Annotated[str, AnyCase]
    bits: Literal[4, 8, 16, 32]
    budget: Annotated[Budget, AnyCase]
    gates: Gates = Gates()
    methods: Annotated[tuple[Annotated[Method, AnyCase], ...], OneOrMany] = ()
    """With none, weights are rounded to nearest."""
    group_size: int | Literal["row"] | None = None
    """How many weights share a scale."""
    bits_per_weight: float | None = Field(default=None, ge=3, le=9)
    """The most for each block weight, scales included. Unset, 5.25 unless the budget needs more."""
    max_kl: float | None = Field(default=None, gt=0)
    max_size: float | None = Field(default=None, gt=0)
    """In MB, for all that an app downloads. An 8-bit recipe narrows layers only to meet it."""
    min_size: float | None = Field(default=None, gt=0)
    """The MB of model file that the allocation fills, whatever the KL."""
    calibration: LocalPath | None = None
    own_samples: bool = False
    """The model writes half of the calibration rows, though there is a file."""
    calibration_tokens: int | None = Field(default=None, ge=512, le=2**20)
    """Unset, a job's plan chooses by the model's size."""
    route: Annotated[Literal["auto", "direct", "second"], AnyCase] = "auto"
    """`auto` takes the fallback route only if the direct writers cannot express the model."""
    seed: int = Field(0, ge=0, lt=2**32)
    vocabulary: int | Literal["auto"] | None = None
    """How many tokens to keep. Their ids change. `auto` measures how many pay for their bytes."""
    languages: Languages = ()
    """Whose tokens are kept, after those of the user's text. By default, English."""

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    @property
    def mixes_bits(self) -> bool:
        """Whether its layers may have from 4 to 8 bits."""
        return self.bits == 4 or (self.quantized and bool(self.max_size))

    @property
    def calibrated(self) -> bool:
        return self.mixes_bits or bool(self.methods)

    @property
    def reads_text(self) -> bool:
        return self.calibrated or bool(self.vocabulary)

    @property
    def kept_tokens(self) -> int | None:
        """Its `vocabulary`, if that is a number."""
        return None if self.vocabulary == "auto" else self.vocabulary

    @property
    def default_gates(self) -> Gates:
        """Its budget's limits. The budget `task` holds the user's rows to the usual ones."""
        if self.budget != "task":
            return BUDGETS[self.budget]
        return BUDGETS.get(self.format, BUDGETS[BUDGET_OF_BITS[self.bits]])

    def of(self, kind: type[R]) -> R:
        """This recipe, for code that knows its format and reads that format's keys."""
        assert isinstance(self, kind)
        return self

    def idle_keys(self) -> dict[str, str]:
        """The keys that would do nothing here, each with why. Setting one is refused."""
        idle = {}
        if self.bits != 4:
            for key in ("max_kl", "bits_per_weight", "group_size"):
                idle[key] = f"it is for 4-bit recipes, not {self.name}"
        if not self.quantized:
            idle["methods"] = f"{self.name} does not quantise"
            idle["max_size"] = f"it is for 4-bit and 8-bit recipes, not {self.name}"
        if not self.reads_text:
            idle["calibration"] = f"{self.name} has no methods, so it reads no text"
        if not self.calibrated:
            for key in ("calibration_tokens", "seed"):
                idle[key] = f"{self.name} has no methods, so it is not calibrated"
        if self.bits != 4:
            idle["min_size"] = f"it is for 4-bit recipes, not {self.name}"
        if not self.calibrated:
            idle["own_samples"] = f"{self.name} has no methods, so it is not calibrated"
        return idle

    @field_validator("format")
    @classmethod
    def _registered(cls, name: str) -> str:
        if name not in RECIPES:
            raise ValueError(f"no format is called {name}. {suggestion(name, list(RECIPES))}")
        return name

    @field_validator("group_size", mode="before")
    @classmethod
    def _group(cls, size: Any) -> Any:
        if isinstance(size, bool):  # It has its own refusal.
            return size
        word = str(size).strip().lower().removesuffix(".0")
        if word != "row" and not (word.isdecimal() and int(word) and int(word) % 32 == 0):
            raise ValueError(f"give a multiple of 32, or row, not {size}.")
        return word

    @field_validator("vocabulary", mode="before")
    @classmethod
    def _count(cls, count: Any) -> Any:
        if isinstance(count, bool):  # It has its own refusal.
            return count
        word = str(count).strip().lower().removesuffix(".0").replace("_", "")
        if word != "auto" and not (word.isdecimal() and int(word) >= FEWEST_TOKENS):
            raise ValueError(f"give a number of tokens from {FEWEST_TOKENS}, or auto, not {count}.")
        return word

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.bits not in self.BITS:
            raise ValueError(f"bits: {self.format} takes {self.BITS}, not {self.bits}.")
        if not isinstance(self, ExecutorchRecipe | LitertlmRecipe):
            if self.group_size == "row":
                raise ValueError("group_size: row is for ExecuTorch and LiteRT-LM recipes.")
            if "rotate" in self.methods:
                raise ValueError("methods: rotate is for ExecuTorch and LiteRT-LM recipes.")
        if self.languages and not self.vocabulary:
            raise ValueError("languages: they only choose the tokens to keep. Set vocabulary too.")
        for key, why in self.idle_keys().items():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key}: {why}. Remove the key.")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _of_its_format(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """Accept a built-in's name, a file, or keys, which may stand on top of a `base`."""
        if cls is not Recipe:
            return validate(value)
        if isinstance(value, str | Path):
            path = folder_of(info) / typed_path(value)
            if _is_file(str(value), path):
                return document.read(path, Recipe, name=safe_name(path.stem))
            value = {"base": str(value)}
        if not isinstance(value, dict):
            return validate(value)
        keys = _on_its_base(value) if "base" in value else value
        kind = RECIPES.get(str(keys.get("format")).strip().lower())
        if not kind:  # That is the fault to report, and no format's key is one.
            shared = [key for key in keys if key in cls.model_fields or not _formats_with(key)]
            return validate({key: keys[key] for key in shared})
        return kind.model_validate(_for_format(keys, kind), context=info.context)


class ExecutorchRecipe(Recipe):
    BITS = (4, 8, 32)
    LOWERING_KEYS = ("prefill_chunk", "ring_cache", "cache_bits")

    head_bits: Literal[4, 8] = 8
    """4 gives a head of two stages."""
    prefill_chunk: int = Field(128, ge=1)
    ring_cache: bool = False
    """Sliding layers keep one window alone, and the file refuses to go back past it."""
    cache_bits: Literal[8, 32] = 32
    """Of the keys and values that attention keeps."""

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.bits != 4:
            idle["head_bits"] = f"4 is for 4-bit recipes, not {self.name}"
        if not self.quantized:
            idle["cache_bits"] = f"8 is for quantised recipes, not {self.name}"
        return idle


class LitertlmRecipe(Recipe):
    BITS = (4, 8, 32)
    LOWERING_KEYS = ("fp32_activations",)

    fp32_activations: bool = False
    """Ask a GPU for them even if the model's range does not need that."""

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if not self.quantized:
            idle["fp32_activations"] = f"{self.name} always asks for them"
        return idle


class Pt2Recipe(Recipe):
    BITS = (32,)
    LOWERING_KEYS = ("ring_cache",)

    ring_cache: bool = False


class OnnxRecipe(Recipe):
    BITS = (4, 8, 32)
    LOWERING_KEYS = ("half",)

    half: bool = False
    """Compute in fp16 wherever that cannot overflow."""

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.bits != 4:
            idle["half"] = f"it is for 4-bit recipes, not {self.name}"
        return idle


class GgufRecipe(Recipe):
    BITS = (4, 8, 16)

    head_bits: Literal[8, 16] = 8
    """16 leaves the head unquantised."""
    mixture: Literal["Q3_K_M", "IQ4_XS", "Q4_K_M"] = DEFAULT_MIXTURE
    """The file of llama-quantize whose size it fills, unless a limit gives another."""

    @field_validator("mixture", mode="before")
    @classmethod
    def _in_capitals(cls, name: Any) -> Any:
        return name.strip().upper() if isinstance(name, str) else name

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        idle["group_size"] = "GGUF's block types fix it"
        if self.bits != 4:
            idle["mixture"] = f"it is for gguf-q3 and gguf-q4, not {self.name}"
        if not self.quantized:
            idle["head_bits"] = f"{self.name} does not quantise"
        return idle


class AwqRecipe(Recipe):
    BITS = (4,)


RECIPES: dict[str, type[Recipe]] = {
    "executorch": ExecutorchRecipe,
    "litertlm": LitertlmRecipe,
    "pt2": Pt2Recipe,
    "onnx": OnnxRecipe,
    "gguf": GgufRecipe,
    "awq-gemm": AwqRecipe,
    "awq": AwqRecipe,
}
"""By the name of the format."""


def _is_file(text: str, path: Path) -> bool:
    if text.strip().lower() in built_in():
        return False
    return os.path.isfile(path) or path.suffix.lower() in (".yaml", ".yml")


def _on_its_base(given: dict[str, Any]) -> dict[str, Any]:
    """The base's keys with the user's on top, less those of the base that no longer apply."""
    name = str(given["base"]).strip().lower()
    if name not in built_in():
        raise ValueError(
            f"no recipe is called {given['base']}. {suggestion(name, list(built_in()))}"
        )
    # An empty key keeps the base's value, and a mistyped one is still reported.
    own = {key: item for key, item in given.items() if item is not None or not _formats_with(key)}
    own.pop("base", None)
    base = {"name": name, **built_in()[name]}
    if str(own.get("format", base["format"])).strip().lower() != base["format"]:
        base = {key: item for key, item in base.items() if key in Recipe.model_fields}
        base["methods"] = [method for method in base.get("methods", ()) if method != "rotate"]
    if own.get("methods") in ([], ()) and own.get("bits", base["bits"]) != 4:
        base.pop("calibration_tokens", None)
    return base | own


def _for_format(keys: dict[str, Any], kind: type[Recipe]) -> dict[str, Any]:
    """The keys, without those of other formats that are left empty. One that is set is refused."""
    foreign = [key for key in keys if key not in kind.model_fields and _formats_with(key)]
    for key in foreign:
        if keys[key] is not None:
            context = {"key": key, "formats": " and ".join(_formats_with(key))}
            message = "only {formats} recipes have this key. Remove it."
            raise PydanticCustomError("unknown_key", message, context)
    return {key: item for key, item in keys.items() if key not in foreign}


def _formats_with(key: str) -> list[str]:
    return [name for name, kind in RECIPES.items() if key in kind.model_fields]
