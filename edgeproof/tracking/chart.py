"""The geometry of the reports' plots. The templates draw them.

Places are percentages of the area, so that a plot takes any width and its text keeps its size.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

SMALLEST_KL = 1e-12
MOST_STEPS = 5
"""Between an axis's ticks. A phone has room for no more labels."""
MARGIN = 0.08
Series = Sequence[tuple[int, float | None]]


@dataclass(frozen=True)
class Linear:
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> "Linear":
        low = min(values)
        high = max(values)
        margin = MARGIN * (high - low or abs(high) or 1)
        return cls(max(low - margin, min(low, 0)), high + margin)

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / MOST_STEPS))
        step = next(unit * n for n in (1, 2, 5, 10, 20) if span / (unit * n) <= MOST_STEPS)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [step * count for count in steps]


@dataclass(frozen=True)
class Logarithmic:
    """`low` and `high` are exponents of ten."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> "Logarithmic":
        powers = [_power(value) for value in values] or [-1]
        margin = max(MARGIN * (max(powers) - min(powers)), 0.25)
        return cls(min(powers) - margin, max(powers) + margin)

    def share(self, value: float) -> float:
        return (_power(value) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        span = self.high - self.low
        digits = (1, 2, 5) if span <= 2 else (1,)
        powers = range(math.floor(self.low), math.ceil(self.high) + 1, math.ceil(span / MOST_STEPS))
        ticks = (digit * 10.0**power for power in powers for digit in digits)
        return [tick for tick in ticks if self.low <= math.log10(tick) <= self.high]


@dataclass(frozen=True)
class Chart:
    across: Linear
    up: Linear | Logarithmic

    def x(self, value: float) -> float:
        return round(100 * self.across.share(value), 2)

    def y(self, value: float) -> float:
        """From the top. A value beyond the axis is put at its end."""
        return round(100 * min(max(1 - self.up.share(value), 0), 1), 2)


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
