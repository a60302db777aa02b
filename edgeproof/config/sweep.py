"""The key `sweep`: try each recipe at several sizes, and publish only the smallest that passes."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from edgeproof.config.settings import Settings

DEFAULT_SWEEP_RECIPE = "xnnpack-8da4w"
"""An 8-bit recipe has little room between its smallest file and its default."""
DEFAULT_POINTS = 4
MOST_POINTS = 20


def _listed(value: Any) -> Any:
    """Accept one size, several, or a text such as "55, 65 MB"."""
    sizes = []
    for each in value if isinstance(value, list | tuple) else [value]:
        text = re.sub(r"(?i)mb", " ", str(each))
        sizes += re.findall(r"[^\s,;]+", text)
    return sizes


def _in_order(sizes: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(sorted(set(sizes)))


Size = Annotated[float, Field(gt=0, lt=1e6)]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(_listed), AfterValidator(_in_order)]


class Sweep(Settings):
    sizes: Sizes = Field(default=(), max_length=MOST_POINTS)
    """In MB. Each is a `max_size` for every quantised recipe."""
    points: int = Field(default=DEFAULT_POINTS, ge=1, le=MOST_POINTS)
    """Without `sizes`, how many files each quantised recipe makes, its own included."""


def _from_shorthand(value: Any) -> Any:
    """Accept true, false, or the sizes alone."""
    if value is None or isinstance(value, dict | Sweep):
        return value
    switch = str(value).strip().lower()
    if switch in ("true", "yes", "on", "false", "no", "off"):
        return {} if switch in ("true", "yes", "on") else None
    return {"sizes": value}


SweepKey = Annotated[Sweep | None, BeforeValidator(_from_shorthand)]
