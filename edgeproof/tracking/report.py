"""Self-contained HTML reports: one for each job, and one for the whole run."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from edgeproof.checks.task import SHOWN
from edgeproof.outcome import Outcome, Result
from edgeproof.publish.figures import (
    CLOSENESS,
    changes,
    figure,
    figures,
    marks,
    number,
    percent,
    trimming_costs,
)
from edgeproof.publish.proof import is_least
from edgeproof.publish.smallest import conclusion, is_sweep, succeeded
from edgeproof.text.names import printable
from edgeproof.text.redact import redact
from edgeproof.tracking.chart import Chart, Linear, Logarithmic, thinned
from edgeproof.tracking.plots import SIZE, SPEED, plots

TILES = {
    "size_mb": "MB",
    "download_mb": "MB to download",
    "ram_mb": "MB of RAM",
    "prefill_tok_s": "prefill tokens/s",
    "decode_tok_s": "decode tokens/s",
    "node_decode_tok_s": "tokens/s in Node",
    "wasm_decode_tok_s": "tokens/s in the browser",
    "texts_s": "texts/s",
    "node_texts_s": "texts/s in Node",
    "wasm_texts_s": "texts/s in the browser",
}
COLUMNS = {
    "kl_task": "KL on task",
    "kl": "KL",
    "top1": "Top-1",
    "cosine": "Cosine",
    "label_kl": "KL of scores",
    "size_mb": "MB",
    "ram_mb": "RAM, MB",
    "prefill_tok_s": "Prefill tok/s",
    "decode_tok_s": "Decode tok/s",
    "node_decode_tok_s": "Node tok/s",
    "wasm_decode_tok_s": "Browser tok/s",
    "texts_s": "Texts/s",
}
"""Of a run's table, where some job has the metric."""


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


def task_figure(metrics: Mapping[str, float | None]) -> str:
    """The score or, where there is none, the agreement. Empty if there is no task."""
    if "task_score" in metrics:
        return percent(metrics["task_score"])
    return f"{percent(metrics['task_agreement'])} agreement" if "task_agreement" in metrics else ""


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
TEMPLATES.filters.update(changes=changes, task_figure=task_figure)
TEMPLATES.filters.update(closeness=CLOSENESS.get, figure=figure)
TEMPLATES.tests.update(least=is_least)


def job_report(outcome: Outcome) -> str:
    result = outcome.result()
    manifest = outcome.manifest
    series = thinned(manifest.kl_by_position) if manifest else []
    limit = None
    if manifest and manifest.recipe["budget"] != "task":  # That budget's limit is on other text.
        limit = manifest.gates.get("max_kl")
    chart = None
    if manifest and series:
        values = [kl for kl in (limit, *(kl for _, kl in series)) if kl is not None]
        chart = Chart(Linear(0, max(manifest.context, series[-1][0])), Logarithmic.around(values))
    return TEMPLATES.get_template("job.html.jinja").render(
        outcome=outcome,
        result=result,
        manifest=manifest,
        figures=figures(result.metrics),
        tiles=TILES,
        shown=SHOWN,
        series=series,
        limit=limit,
        chart=chart,
    )


def run_report(name: str, outcomes: Sequence[Outcome]) -> str:
    results = [outcome.result() for outcome in outcomes]
    swept = is_sweep(results)
    measured = {metric for result in results for metric in result.metrics}
    columns = {}
    for metric, label in COLUMNS.items():
        if metric == "size_mb" and "download_mb" in measured:
            columns["download_mb"] = "Download, MB"
        elif metric in measured:
            columns[metric] = label
    return TEMPLATES.get_template("run.html.jinja").render(
        name=name,
        rows=list(zip(outcomes, results, strict=True)),
        succeeded=succeeded(results),
        conclusion=conclusion(results) if swept else None,
        columns=columns,
        plots=plots(outcomes, (SIZE, SPEED) if swept else (SIZE,)),
        warnings=warnings_of(results),
    )


def warnings_of(results: Sequence[Result]) -> dict[str, list[int]]:
    """Each warning once, with the jobs that have it, numbered from 1."""
    warnings: dict[str, list[int]] = {}
    for row, result in enumerate(results, start=1):
        for warning in result.warnings:
            warnings.setdefault(warning, []).append(row)
    return warnings


def sweep_plots(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """Each plot of a sweep's report as an SVG file, by its name."""
    template = TEMPLATES.get_template("plot.svg.jinja")
    return {
        f"{plot.name}.svg": template.render(plot=plot) for plot in plots(outcomes, (SIZE, SPEED))
    }
