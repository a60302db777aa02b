"""Hold a job's evidence against its limits."""

from importlib.metadata import version
from pathlib import Path

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.licence import stated_licence
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checks.task import Paired
from edgeproof.checks.task_budget import for_the_task_alone
from edgeproof.checks.verdict import explain, first_bad_position, judge, unapplied
from edgeproof.config.gates import Gates
from edgeproof.config.pipeline import Job
from edgeproof.formats import FORMATS
from edgeproof.formats.programs import program_of, unexcused
from edgeproof.outcome import Outcome
from edgeproof.records.evidence import Evidence
from edgeproof.records.manifest import (
    Balance,
    Check,
    Manifest,
    Quantization,
    Source,
)
from edgeproof.records.task import ANSWERS, Answers
from edgeproof.stages.download import size_evidence
from edgeproof.stages.keys import versions
from edgeproof.stages.programs import needed
from edgeproof.stages.records import BALANCE, EVIDENCE, LOWERING_EVIDENCE, QUANTIZATION, JobPlan
from edgeproof.stages.route import choose_route, trace_error_in
from edgeproof.stages.rows import check_original
from edgeproof.stages.table import GATES, LONGER_PROBES
from edgeproof.workspace import Entry


def verdict_on(plan: JobPlan, entries: list[Entry]) -> Outcome:
    """The outcome of the file that these stages made, with no folder yet."""
    lowered = next(entry.folder for entry in entries if entry.stage == "lower")
    return judged(plan, entries, lowered)


def judged(
    plan: JobPlan, entries: list[Entry], artifact: Path, more: Evidence | None = None
) -> Outcome:
    """An outcome with a verdict and no folder. `artifact` is the model's file or folder."""
    job = plan.job
    folders = {entry.stage: entry.folder for entry in entries}
    evidence = more or Evidence()
    if "lower" in folders and (folders["lower"] / LOWERING_EVIDENCE).exists():
        evidence += Evidence.read(folders["lower"] / LOWERING_EVIDENCE)
    for gate in GATES:
        if gate in folders:
            measured = Evidence.read(folders[gate] / EVIDENCE)
            evidence = evidence.revised(measured) if gate == LONGER_PROBES else evidence + measured
    if job.recipe.budget == "task":
        evidence = for_the_task_alone(evidence, job.gates)
    paired = _paired_answers(job, folders)
    if paired:
        warnings = paired.warnings(job.gates.max_task_drop or 0)
        evidence += paired.evidence() + Evidence(warnings=tuple(warnings))
    evidence += size_evidence(job.recipe, artifact)
    task = paired.task(job.task.name) if paired and job.task else None
    return Outcome(
        job=job,
        manifest=_manifest(plan, folders, evidence).but(task=task),
        cached=all(entry.cached for entry in entries),
        usage={entry.stage: entry.usage for entry in entries},
        pairs=paired.shown() if paired else (),
    )


def _paired_answers(job: Job, folders: dict[str, Path]) -> Paired | None:
    """Both models' answers, or None if there is no task or the artifact did not run."""
    if "task" not in folders or not (folders["task"] / ANSWERS).exists():
        return None
    check_original(job, folders["answers"])
    original = Answers.read(folders["answers"] / ANSWERS)
    return Paired.of(original, Answers.read(folders["task"] / ANSWERS), job.scoring)


def _manifest(plan: JobPlan, folders: dict[str, Path], evidence: Evidence) -> Manifest:
    """The verdict on the evidence. It lists no files yet."""
    job = plan.job
    recipe = job.recipe
    budget = recipe.default_gates
    checks = [judge(measurement, job.gates) for measurement in evidence.measurements]
    checks += unapplied(checks, _limits_to_apply(job, folders), budget)
    reason = explain(checks, list(unexcused(checks, needed(job))))

    metrics: dict[str, float | int | None] = dict(evidence.metrics)
    metrics["first_bad_position"] = first_bad_position(checks)
    metrics["checks_not_run"] = sum(check.status == "not run" for check in checks)
    quantization = None
    if "quantize" in folders:
        quantization = Quantization.read(folders["quantize"] / QUANTIZATION)
        metrics["bits_per_weight"] = quantization.bits_per_weight
    route = None
    if "export" in folders:
        route = choose_route(recipe, trace_error_in(folders["export"]))
    recipe_keys = recipe.model_dump(mode="json", exclude={"gates"})
    recipe_keys["calibration"] = recipe.calibration and recipe.calibration.name
    series = [each.kl for each in evidence.measurements if each.gate == "long-context" and each.kl]

    return Manifest(
        name=job.name,
        kind=plan.kind,
        encoding=plan.encoding,
        origin=job.origin,
        license=job.license,
        source=_source(plan.checkpoint),
        recipe=recipe_keys,
        route=route,
        chat_template_kwargs=job.chat_template_kwargs,
        context=plan.context,
        window=read_json(folders["reference"] / "probes.json")["window"],
        versions={
            "edgeproof": version("edgeproof"),
            **versions(recipe.format, bool(plan.encoding)),
        },
        runtime=dict(FORMATS[recipe.format].oldest),
        gates=job.gates.model_dump(mode="json"),
        changed_limits=job.gates.changed_from(budget),
        status="failed" if reason else "passed",
        reason=reason,
        warnings=(*plan.warnings, *evidence.warnings, *_waived(job, checks)),
        checks=tuple(checks),
        metrics=metrics,
        kl_by_position=series[0] if series else (),
        samples=evidence.samples,
        example=evidence.example,
        serving=evidence.serving,
        balance=Balance.read(folders["balance"] / BALANCE) if "balance" in folders else None,
        quantization=quantization,
        files={},
    )


def _limits_to_apply(job: Job, folders: dict[str, Path]) -> Gates:
    """Its gates, less those whose rows were not read, as in an attempt or by `verify`."""
    gates = job.gates
    if "task" not in folders:
        gates = gates.but(min_task_score=None)
    if not job.evaluation:
        gates = gates.but(max_evaluation_kl=None)
    return gates


def _waived(job: Job, checks: list[Check]) -> list[str]:
    """A warning for each program that the file is for, and that a waiver let it go without."""
    skipped = {program_of(check) for check in checks if check.status == "not run"}
    return [
        f"It was not run in {program.title}, since that check was waived."
        for program in FORMATS[job.recipe.format].programs
        if program.name in skipped and not program.optional and program not in needed(job)
    ]


def _source(checkpoint: Checkpoint) -> Source:
    base = _source(checkpoint.base) if checkpoint.base else None
    return Source(
        name=checkpoint.name,
        revision=checkpoint.revision,
        digests=checkpoint.digests,
        model_type=checkpoint.text_config()["model_type"],
        **stated_licence(checkpoint),
        base=base,
    )
