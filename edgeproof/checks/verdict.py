"""Hold measurements against limits. Needs no torch, so a changed gate is judged at once."""

from collections.abc import Collection, Iterator, Sequence

from edgeproof.config.gates import ENCODER_LIMITS, Gates
from edgeproof.records.evidence import ON_EVALUATION, ON_TASK_ROWS, Figure, Gate, Measurement
from edgeproof.records.manifest import Check

MAY_NOT_APPLY: dict[str, tuple[Gate, str]] = {
    "max_evaluation_kl": ("parity", "no evaluation text is left to measure"),
    "min_task_score": ("task", "no row was scored against a right answer"),
    "min_recall_ratio": ("long-context", "the original recalls too few facts to compare with"),
    "min_stop_ratio": ("generation", "the original ends too few turns to compare with"),
}
"""The limits whose figure a model or a file of rows may not give, each with its gate and why."""
CLOSENESS = ("max_kl", "min_top1", "max_perplexity_ratio", *ENCODER_LIMITS)
"""The limits on the distance between two models' outputs."""
FOLLOW_CLOSENESS = (
    "max_evaluation_kl",
    "min_recall_ratio",
    "min_stop_ratio",
    "max_task_drop",
    "min_task_score",
)


def is_closeness(check: Check) -> bool:
    """Whether a file that is closer to the original would do better in it."""
    return check.value is not None and check.key in (*CLOSENESS, *FOLLOW_CLOSENESS)


def is_on_users_rows(check: Check) -> bool:
    is_evaluation = check.key == "max_evaluation_kl" or check.name.endswith(ON_EVALUATION)
    return check.gate == "task" or is_evaluation or check.name.endswith(ON_TASK_ROWS)


def judge(measurement: Measurement, gates: Gates) -> Check:
    check = Check(
        gate=measurement.gate,
        name=measurement.name,
        status=measurement.status or "failed",
        value=measurement.value,
        key=measurement.limit,
        detail=measurement.detail,
    )
    if measurement.limit is None:
        failed = check.status == "failed"
        return check.but(first_bad_position=measurement.position) if failed else check
    value = measurement.value
    limit = getattr(gates, measurement.limit)
    if limit is None:
        return check.but(status="not applicable", detail=f"{measurement.limit} is not set")
    if measurement.limit == "identical_greedy":
        if not limit:
            return check.but(status="not applicable", detail="only fp32 must give the same text")
        limit = 0
    if measurement.limit == "max_late_ratio":
        value = _late_ratio(measurement, (gates.late_floor or 0) / limit)
    if value is not None and (
        value >= limit if measurement.limit.startswith("min_") else value <= limit
    ):
        return check.but(status="passed", value=value, limit=float(limit))
    position = _onset(measurement.kl, limit) if measurement.kl else measurement.position
    return check.but(value=value, limit=float(limit), first_bad_position=position)


def unapplied(checks: Sequence[Check], gates: Gates, defaults: Gates) -> Iterator[Check]:
    """A failure for each limit that is stricter than its default, and that judged nothing."""
    applied = {check.key for check in checks}
    failed = {check.gate for check in checks if check.status == "failed"}
    for key, (gate, why) in MAY_NOT_APPLY.items():
        limit = getattr(gates, key)
        default = getattr(defaults, key)
        is_set = limit is not None and (default is None or limit > default)
        if is_set and key not in applied and gate not in failed:
            name = f"gates.{key} could not be applied"
            yield Check(gate=gate, name=name, status="failed", key=key, detail=why)


def _late_ratio(measurement: Measurement, least_baseline: float) -> float | None:
    if measurement.value is None or measurement.baseline is None:
        return None
    return measurement.value / max(measurement.baseline, least_baseline, 1e-12)


def _onset(series: tuple[tuple[int, Figure], ...], limit: float) -> int:
    """Where the stretch of positions that is most clearly over the limit begins."""
    best = 0.0
    onset = series[0][0]
    excess = 0.0
    start = series[0][0]
    for position, kl in series:
        if excess <= 0:
            excess = 0
            start = position
        # Capped, so that one unlucky position does not outweigh a run of good ones.
        excess += min(3 * limit, 3 * limit if kl is None else kl) - limit
        if excess > best:
            best = excess
            onset = start
    return onset


def explain(checks: list[Check], owed: Collection[Check] = ()) -> str | None:
    """Each cause once: a gate's first failure, with its figure, limit and start. Or None.

    `owed` are the checks that were not run and had to be, which fail their gates too.
    """
    firsts: dict[str, Check] = {}
    for check in (*(check for check in checks if check.status == "failed"), *owed):
        firsts.setdefault(check.gate, check)
    by_cause: dict[object, list[Check]] = {}
    for check in firsts.values():
        cause = CLOSENESS if check.key in CLOSENESS else (check.name, check.detail)
        by_cause.setdefault(cause, []).append(check)
    sentences = []
    for first, *others in by_cause.values():
        gates = " and ".join(check.gate for check in others)
        sentences.append(_sentence(first) + (f", which fails {gates} too" if others else ""))
    return "; ".join(sentences) or None


def _sentence(check: Check) -> str:
    if check.status == "not run":
        return f"{check.gate}: {check.name} was not run, and is not waived ({check.detail})"
    where = (
        "" if check.first_bad_position is None else f", from position {check.first_bad_position}"
    )
    if check.limit is None:
        return f"{check.gate}: {check.name}: {check.detail}{where}"
    digits = 7 if check.key in ("min_cosine", "min_worst_cosine") else 4
    figure = "not a number" if check.value is None else f"{check.value:.{digits}g}"
    limit = f"a limit of {check.limit:g} (gates.{check.key})"
    detail = f" ({check.detail})" if check.gate == "task" and check.detail else ""
    return f"{check.gate}: {check.name} is {figure} against {limit}{where}{detail}"


def first_bad_position(checks: list[Check]) -> int | None:
    """Where the logits go wrong. A failure with no KL series behind it places that less exactly."""
    placed = [check for check in checks if check.first_bad_position is not None]
    by_kl = [check for check in placed if check.key == "max_kl"]
    return min((check.first_bad_position or 0 for check in by_kl or placed), default=None)
