"""The budget `task`: closeness is judged on the user's rows, and structure as it always is."""

import math

from edgeproof.checks.verdict import CLOSENESS
from edgeproof.config.gates import Gates
from edgeproof.records.evidence import ON_TASK_ROWS, Evidence, Measurement

LEAST_ROWS = 100
SMALLEST_DROP = 0.01
NOT_JUDGED = "the budget is task, so this is only reported"


def rows_needed(gates: Gates) -> int:
    """How many it takes to tell, at 95%, that a file which loses no row is within the limit."""
    drop = max(gates.max_task_drop or 0, SMALLEST_DROP)
    return max(LEAST_ROWS, math.ceil(round(3 / drop, 6)))


def for_the_task_alone(evidence: Evidence, gates: Gates) -> Evidence:
    """The evidence, with nothing held against the file for its distance on the probes."""
    prose = evidence.metrics.get("kl_prose")
    return evidence.but(
        measurements=tuple(_rejudged(each, prose, gates) for each in evidence.measurements)
    )


def _rejudged(measurement: Measurement, prose: float | None, gates: Gates) -> Measurement:
    """`prose` is the file's KL on a short passage."""
    value = measurement.value
    if measurement.limit not in CLOSENESS or measurement.name.endswith(ON_TASK_ROWS):
        return measurement
    if value is None:  # NaN fails under every budget.
        return measurement
    if measurement.gate == "parity":
        return measurement.but(limit=None, status="not applicable", detail=NOT_JUDGED)
    if measurement.gate == "runtime" or value <= (gates.max_kl or 0):
        return measurement
    # A window, a long prompt or a long answer must not add to the distance that it has anyway.
    return measurement.but(
        name=f"{measurement.name}, over its KL on a short passage",
        limit="max_late_ratio",
        baseline=prose,
        position=measurement.kl[0][0] if measurement.kl else measurement.position,
        kl=(),
    )
