"""The geometry of the reports' plots. The templates draw them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH = 880
HEIGHT = 280
LEFT = 60
RIGHT = 20
TOP = 22
BOTTOM = 42
SMALLEST_KL = 1e-12
Series = Sequence[tuple[int, float | None]]


@dataclass(frozen=True)
class Chart:
    """A linear x axis from zero, and a logarithmic y axis over whole decades."""

    x_max: float
    low: int
    high: int
    width: int = WIDTH
    height: int = HEIGHT
    left: int = LEFT
    right: int = WIDTH - RIGHT
    top: int = TOP
    bottom: int = HEIGHT - BOTTOM

    @classmethod
    def around(cls, x_max: float, ys: Sequence[float]) -> "Chart":
        powers = [_power(y) for y in ys] or [-1]
        return cls(x_max or 1, math.floor(min(powers) - 0.05), math.ceil(max(powers) + 0.05))

    def x(self, value: float) -> float:
        return round(self.left + (self.right - self.left) * value / self.x_max, 1)

    def y(self, value: float) -> float:
        share = (_power(value) - self.low) / (self.high - self.low)
        return round(self.bottom - (self.bottom - self.top) * share, 1)

    @property
    def x_ticks(self) -> list[float]:
        unit = 10.0 ** math.floor(math.log10(self.x_max / 8))
        step = next(unit * n for n in (1, 2, 5, 10, 20) if self.x_max / (unit * n) <= 8)
        return [step * i for i in range(int(self.x_max / step) + 1)]

    @property
    def y_ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low) / 6)
        return [10.0**power for power in range(self.high, self.low - 1, -step)]


def thinned(series: Series, most: int = 128) -> Series:
    """Means over equal runs of points. A run with a value that is not finite has no mean."""
    size = math.ceil(len(series) / most) or 1
    runs = [series[start : start + size] for start in range(0, len(series), size)]
    return [(run[0][0], _mean([value for _, value in run])) for run in runs]


def _mean(values: list[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return fmean(finite) if len(finite) == len(values) else None


def _power(value: float) -> float:
    return math.log10(max(value, SMALLEST_KL))
