"""A recipe says which format to write, and how to quantise for it."""

import os
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from ruamel.yaml import YAML

from edgeproof.config import document
from edgeproof.config.gates import Budget, Gates
from edgeproof.config.languages import Languages
from edgeproof.config.settings import AnyCase, LocalPath, OneOrMany, folder_of, suggestion
from edgeproof.formats import FORMATS, FormatKeys
from edgeproof.text.locations import typed_path
from edgeproof.text.names import safe_name

DEFAULT_BITS_PER_WEIGHT = 5.25
Method = Literal["search", "awq", "rotate", "gptq", "tune"]


@cache
def built_in() -> dict[str, dict[str, Any]]:
    paths = sorted((files("edgeproof.configs") / "recipes").iterdir(), key=lambda path: path.name)
    return {
        path.name.removesuffix(".yaml"): YAML(typ="safe").load(path.read_text()) for path in paths
    }


class Recipe(FormatKeys):
    name: Annotated[str, AnyCase] = Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,63}$")
    description: str = ""
    format: Annotated[str, AnyCase]
    bits: Literal[4, 8, 16, 32]
    budget: Annotated[Budget, AnyCase]
    gates: Gates = Gates()
    methods: Annotated[tuple[Annotated[Method, AnyCase], ...], OneOrMany] = ()
    """With none, weights are rounded to nearest."""
    tune_minutes: float = Field(10, gt=0)
    """The longest that `tune` may take. It then keeps what it has."""
    group_size: int | Literal["row"] | None = None
    """How many weights share a scale."""
    head_bits: Literal[4, 8, 16] = 8
    """4 gives ExecuTorch a head of two stages, and 16 leaves a GGUF's unquantised."""
    bits_per_weight: float | None = Field(default=None, ge=4, le=9)
    """The most for each block weight, scales included. Unset, 5.25 unless the budget needs more."""
    max_kl: float | None = Field(default=None, gt=0)
    max_size: float | None = Field(default=None, gt=0)
    """In MB."""
    calibration: LocalPath | None = None
    calibration_tokens: int | None = Field(default=None, ge=512, le=2**20)
    """Unset, a job's plan chooses by the model's size."""
    ring_cache: bool = False
    """Sliding layers keep one window alone, and the file refuses to go back past it."""
    route: Annotated[Literal["auto", "direct", "second"], AnyCase] = "auto"
    """`auto` takes the second route only if the direct writers cannot express the model."""
    seed: int = Field(0, ge=0, lt=2**32)
    vocabulary: int | None = Field(default=None, ge=256)
    """How many tokens to keep. Their ids change."""
    languages: Languages = ()
    """Whose tokens are kept, after those of the user's text. By default, English."""

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    @property
    def calibrated(self) -> bool:
        return self.bits == 4 or bool(self.methods)

    @property
    def reads_text(self) -> bool:
        return self.calibrated or bool(self.vocabulary)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept a built-in's name, a file, or keys on top of a `base`."""
        if isinstance(value, str | Path):
            path = folder_of(info) / typed_path(value)
            named = str(value).strip().lower() in built_in()
            if not named and (os.path.isfile(path) or path.suffix.lower() in (".yaml", ".yml")):
                return document.read(path, cls, name=safe_name(path.stem)).model_dump()
            value = {"base": str(value)}
        if not isinstance(value, dict) or "base" not in value:
            return value
        name = str(value["base"]).strip().lower()
        if name not in built_in():
            raise ValueError(
                f"no recipe is called {value['base']}. {suggestion(name, list(built_in()))}"
            )
        # An empty key keeps the base's value, and a mistyped one is still reported.
        own = {k: v for k, v in value.items() if v is not None or k not in cls.model_fields}
        del own["base"]
        base = dict(built_in()[name])
        if str(own.get("format", base["format"])).strip().lower() != base["format"]:
            base["methods"] = [each for each in base.get("methods", ()) if each != "rotate"]
        return {"name": name, **base, **own}

    @field_validator("format")
    @classmethod
    def _registered(cls, name: str) -> str:
        if name not in FORMATS:
            raise ValueError(f"no format is called {name}. {suggestion(name, list(FORMATS))}")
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.bits not in (taken := FORMATS[self.format].bits):
            raise ValueError(f"bits: {self.format} takes {taken}, not {self.bits}.")
        if self.bits != 4 and (self.max_kl or self.max_size or self.group_size):
            raise ValueError(
                f"max_kl, max_size and group_size are for 4-bit recipes, not {self.name}."
            )
        if not self.quantized and (self.methods or (self.calibration and not self.vocabulary)):
            raise ValueError(
                f"{self.name} does not quantise, so it takes no methods or calibration."
            )
        if self.ring_cache and "ring_cache" not in FORMATS[self.format].lowering_keys:
            raise ValueError(f"ring_cache: a file of {self.format} does not hold its own cache.")
        if self.languages and not self.vocabulary:
            raise ValueError("languages: they only choose the tokens to keep. Set vocabulary too.")
        if self.calibration and not self.reads_text:
            raise ValueError(f"calibration: {self.name} has no methods, so it reads no text.")
        for traits in FORMATS.values():
            traits.check_recipe(dict(self))
        return self
