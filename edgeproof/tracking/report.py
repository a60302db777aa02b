"""Self-contained HTML reports: one for each job, and one for the whole run."""

import math
from collections.abc import Sequence
from itertools import takewhile

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from edgeproof.checks.task import SHOWN
from edgeproof.outcome import Outcome
from edgeproof.publish.figures import figures, marks, number, percent, trimming_costs
from edgeproof.publish.proof import is_least
from edgeproof.text.names import printable
from edgeproof.text.redact import redact
from edgeproof.tracking.chart import Chart, thinned


def _as_text(value: object) -> object:
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(redact(str(value))) if plain else value


def _agreed(texts: Sequence[str | None]) -> int:
    """How many characters two generations share, back to the start of a word."""
    original = texts[0]
    artifact = texts[1] or ""
    if original is None or original == artifact:
        return len(artifact)
    pairs = zip(original, artifact, strict=False)
    shared = "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], pairs))
    start = max(shared.rfind(" "), shared.rfind("\n")) + 1
    return start if len(shared) - start < 20 else len(shared)  # Some scripts have no spaces.


TEMPLATES = Environment(
    loader=PackageLoader("edgeproof.tracking"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(number=number, percent=percent, agreed=_agreed)
TEMPLATES.filters.update(marks=marks, trimming_costs=trimming_costs)
TEMPLATES.tests.update(least=is_least)


def job_report(outcome: Outcome) -> str:
    result = outcome.result()
    manifest = outcome.manifest
    series = thinned(manifest.kl_by_position) if manifest else []
    limit = manifest.gates.get("max_kl") if manifest else None
    chart = None
    if manifest and series:
        values = [kl for kl in (limit, *(kl for _, kl in series)) if kl is not None]
        chart = Chart.around(max(manifest.context, series[-1][0]), values)
    return TEMPLATES.get_template("job.html.jinja").render(
        outcome=outcome,
        result=result,
        manifest=manifest,
        figures=figures(result.metrics),
        shown=SHOWN,
        series=series,
        limit=limit,
        chart=chart,
    )


def run_report(name: str, outcomes: Sequence[Outcome]) -> str:
    rows = [(outcome.job.name, outcome.result()) for outcome in outcomes]
    points = [
        (number, size, kl, result.status, f"{model}, {result.recipe}")
        for number, (model, result) in enumerate(rows, start=1)
        if (size := result.metrics.get("size_mb")) is not None
        and (kl := result.metrics.get("kl")) is not None
        and math.isfinite(size + kl)
    ]
    chart = None
    if points:
        chart = Chart.around(1.1 * max(p[1] for p in points), [p[2] for p in points])
    return TEMPLATES.get_template("run.html.jinja").render(
        name=name, rows=rows, points=points, chart=chart
    )
