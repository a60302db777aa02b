"""A run's jobs as points: their quality against their size or speed, with its uncertainty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgeproof.checks.task import Z_95
from edgeproof.outcome import Outcome
from edgeproof.publish.figures import number
from edgeproof.publish.smallest import download_mb
from edgeproof.tracking.chart import Chart, Linear, Logarithmic

FAR = 10
"""A limit this many times the highest KL is not drawn, since it would flatten the points."""


@dataclass(frozen=True)
class Quality:
    """A metric that is plotted upwards."""

    metric: str
    error: str | None
    """The metric that is its standard error."""
    label: str

    @property
    def is_share(self) -> bool:
        return self.metric.startswith("task_")


@dataclass(frozen=True)
class Cost:
    """What is plotted across."""

    name: str
    label: str
    of: Callable[[Outcome], float | None]


@dataclass(frozen=True)
class Point:
    row: int
    """In the run's table, from 1."""
    outcome: Outcome
    x: float
    y: float
    low: float
    high: float
    """The ends of its 95% interval."""


@dataclass(frozen=True)
class Rule:
    y: float
    label: str
    is_limit: bool


@dataclass(frozen=True)
class Plot:
    quality: Quality
    cost: Cost
    chart: Chart
    points: list[Point]
    rules: list[Rule]

    @property
    def name(self) -> str:
        return f"{self.quality.metric}_by_{self.cost.name}"


SCORE = Quality("task_score", "task_drop_error", "Task score")
AGREEMENT = Quality("task_agreement", None, "Agreement with the original")
KL = Quality("kl", "kl_error", "KL on the probes, nats")
TASK_KL = Quality("kl_task", "kl_task_error", "KL on the task's rows, nats")
OF_ENCODERS = (
    Quality("cosine_error", None, "One less the mean cosine"),
    Quality("label_kl", None, "KL of the scores, nats"),
)
SIZE = Cost("size", "Download, MB", lambda outcome: download_mb(outcome.result()))
SPEED = Cost(
    "speed", "Decode, tokens/s", lambda outcome: outcome.result().metrics.get("decode_tok_s")
)


def plots(outcomes: Sequence[Outcome], costs: Sequence[Cost]) -> list[Plot]:
    """The task's figure and KL against each cost, less those that no job has measured."""
    metrics = [outcome.manifest.metrics for outcome in outcomes if outcome.manifest]
    on_task = SCORE if any(SCORE.metric in each for each in metrics) else AGREEMENT
    kl = TASK_KL if all(each.job.recipe.budget == "task" for each in outcomes) else KL
    drawn = (
        _plot(outcomes, quality, cost) for quality in (on_task, kl, *OF_ENCODERS) for cost in costs
    )
    return [plot for plot in drawn if plot]


def _plot(outcomes: Sequence[Outcome], quality: Quality, cost: Cost) -> Plot | None:
    points = []
    for row, outcome in enumerate(outcomes, start=1):
        metrics = outcome.result().metrics
        x = cost.of(outcome)
        y = metrics.get(quality.metric)
        if x is None or y is None:
            continue
        margin = Z_95 * (metrics.get(quality.error or "") or 0)
        high = min(y + margin, 1) if quality.is_share else y + margin
        points.append(Point(row, outcome, x, y, max(y - margin, 0), high))
    if not points:
        return None

    rules = _rules(quality, [point.outcome for point in points])
    heights = [rule.y for rule in rules]
    for point in points:
        heights += [point.low or point.y, point.high]
    up = Linear.around(heights) if quality.is_share else Logarithmic.around(heights)
    chart = Chart(Linear.around([point.x for point in points]), up)
    return Plot(quality, cost, chart, points, rules)


def _rules(quality: Quality, outcomes: list[Outcome]) -> list[Rule]:
    """The original's score and the limit, each only if every point has the same."""
    if quality in OF_ENCODERS:
        return []
    if not quality.is_share:
        limit = _common([outcome.job.gates.max_kl for outcome in outcomes])
        highest = max(each.result().metrics[quality.metric] or 0 for each in outcomes)
        if not limit or limit > FAR * highest:
            return []
        return [Rule(limit, f"at most {number(limit)}", is_limit=True)]
    original = _common([each.result().metrics.get("task_score_original") for each in outcomes])
    if quality != SCORE or original is None:
        return []
    rules = [Rule(original, f"original, {original:.1%}", is_limit=False)]
    gates = [outcome.job.gates for outcome in outcomes]
    least = _common(
        [max(original - (each.max_task_drop or 0), each.min_task_score or 0) for each in gates]
    )
    if least:
        rules.append(Rule(least, f"at least {least:.1%}", is_limit=True))
    return rules


def _common(values: Sequence[float | None]) -> float | None:
    return values[0] if len(set(values)) == 1 else None
