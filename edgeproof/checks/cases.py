"""Judge what a model does at a few chosen positions, over enough of them to outweigh chance."""

from collections.abc import Iterable
from dataclasses import dataclass

from edgeproof.records.evidence import Gate, Measurement, not_applicable

LIKELY = 0.2
"""A case counts if the original gives it this probability."""
LEAST_CASES = 4
"""In a good 4-bit file, one token's probability is now and then under half of the original's."""


@dataclass(frozen=True)
class Case:
    position: int
    original: float
    artifact: float


def kept_share(gate: Gate, name: str, limit: str, cases: Iterable[Case], does: str) -> Measurement:
    """The artifact's total probability over the original's."""
    tried = list(cases)
    counted = [case for case in tried if case.original >= LIKELY]
    detail = f"the original {does} in {len(counted)} of {len(tried)} cases"
    if len(counted) < LEAST_CASES:
        return not_applicable(gate, name, f"{detail}, too few to judge")
    return Measurement(
        gate=gate,
        name=name,
        value=sum(case.artifact for case in counted) / sum(case.original for case in counted),
        limit=limit,
        detail=detail,
        position=min(case.position for case in counted),
    )
