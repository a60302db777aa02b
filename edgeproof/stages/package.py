"""Judge a job's evidence, and bind the verdict to the artifact's files."""

import os
import shutil
from importlib.metadata import version
from pathlib import Path

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.licence import stated_licence
from edgeproof.checkpoint.source import Checkpoint
from edgeproof.checks.task import Paired
from edgeproof.checks.verdict import explain, first_bad_position, judge, unapplied
from edgeproof.config.gates import BUDGETS, Gates
from edgeproof.config.pipeline import Job
from edgeproof.errors import EdgeproofError
from edgeproof.formats import FORMATS
from edgeproof.formats.programs import program_of, unexcused
from edgeproof.publish.card import write_card
from edgeproof.records.base import fingerprint
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.records.manifest import (
    MANIFEST,
    REPORT,
    Check,
    File,
    Manifest,
    Quantization,
    Source,
    read_manifest,
)
from edgeproof.records.outcome import Outcome
from edgeproof.records.task import ANSWERS, Answers
from edgeproof.stages.keys import code, versions
from edgeproof.stages.plan import GATES, JobPlan
from edgeproof.stages.programs import needed
from edgeproof.stages.route import choose_route, obstacle_in
from edgeproof.stages.rows import check_original
from edgeproof.tracking.report import job_report
from edgeproof.workspace import Entry, Usage, Workspace, files_in

EVIDENCE = "evidence.json"
QUANTIZATION = "quantization.json"


def package(plan: JobPlan, workspace: Workspace, entries: list[Entry]) -> Outcome:
    """With no entries given, those in the workspace are used."""
    entries = entries or [
        workspace.make(stage, key, _gone) for stage, key in plan.stage_keys.items()
    ]
    folders = {entry.stage: entry.folder for entry in entries}
    size = FORMATS[plan.job.recipe.format].model_bytes(folders["lower"])
    outcome = judged(plan, entries, size)
    manifest = outcome.manifest
    assert manifest

    def build(folder: Path) -> Usage:
        for name, path in files_in(folders["lower"]).items():
            (folder / name).parent.mkdir(exist_ok=True)
            # Users edit small files, and the card may add to a notice. Only the weights are shared.
            (os.link if path.stat().st_size > 2**26 else shutil.copyfile)(path, folder / name)
        write_card(folder, manifest)
        (folder / REPORT).write_text(report, encoding="utf-8", errors="replace")
        files = {
            name: File(sha256=workspace.digest(path), size=path.stat().st_size)
            for name, path in files_in(folder).items()
            if name != REPORT or plan.job.publish_rows
        }
        manifest.but(files=files).write(folder / MANIFEST)
        return Usage()

    report, lowered = job_report(outcome.but(cached=False)), workspace.digests(folders["lower"])
    key = fingerprint(manifest, report, plan.job.publish_rows, lowered, code("publish"))
    folder = workspace.make("package", key, build).folder
    return outcome.but(folder=folder, manifest=read_manifest(folder), report=folder / REPORT)


def judged(plan: JobPlan, entries: list[Entry], size: int, more: Evidence | None = None) -> Outcome:
    """With no folder yet."""
    folders, paired = {entry.stage: entry.folder for entry in entries}, None
    if "task" in folders and (folders["task"] / ANSWERS).exists():  # Unless it did not run.
        check_original(plan.job, folders["answers"])
        original = Answers.read(folders["answers"] / ANSWERS)
        paired = Paired.of(original, Answers.read(folders["task"] / ANSWERS), plan.job.scoring)
    found = (Evidence.read(folders[stage] / EVIDENCE) for stage in GATES if stage in folders)
    return Outcome(
        job=plan.job,
        manifest=_manifest(plan, folders, size, sum(found, more or Evidence()), paired),
        cached=all(entry.cached for entry in entries),
        usage={entry.stage: entry.usage for entry in entries},
        pairs=paired.shown() if paired else (),
    )


def _manifest(
    plan: JobPlan, folders: dict[str, Path], size: int, evidence: Evidence, paired: Paired | None
) -> Manifest:
    """But for its files."""
    job, recipe, size_mb = plan.job, plan.job.recipe, size / 1e6
    task, warnings = None, (*plan.warnings, *evidence.warnings)
    if paired and job.task:
        evidence += paired.evidence()
        task, warnings = (
            paired.task(job.task.name),
            (*warnings, *paired.warnings(job.gates.max_task_drop or 0)),
        )
    if recipe.max_size:
        fault = f"{size_mb:.4g} MB is over the max_size of {recipe.max_size:g}"
        evidence += Evidence(
            measurements=(confirm("runtime", "size", size_mb <= recipe.max_size, fault),)
        )
    checks = [judge(measurement, job.gates) for measurement in evidence.measurements]
    checks += unapplied(checks, _limits_to_apply(job), BUDGETS[recipe.budget])
    reason = explain(checks, list(unexcused(checks, needed(job))))
    metrics: dict[str, float | int | None] = {**evidence.metrics, "size_mb": size_mb}
    metrics["first_bad_position"] = first_bad_position(checks)
    metrics["checks_not_run"] = sum(check.status == "not run" for check in checks)
    record = folders["quantize"] / QUANTIZATION if "quantize" in folders else None
    quantization = Quantization.read(record) if record and record.exists() else None
    if quantization:
        metrics["bits_per_weight"] = quantization.bits_per_weight
    route = choose_route(recipe, obstacle_in(folders["export"])) if "export" in folders else None
    series = [each.kl for each in evidence.measurements if each.gate == "long-context" and each.kl]
    return Manifest(
        name=job.name,
        origin=job.origin,
        license=job.license,
        source=_source(plan.checkpoint),
        recipe=recipe.model_dump(mode="json", exclude={"gates"})
        | {"calibration": recipe.calibration and recipe.calibration.name},
        route=route,
        chat_template_kwargs=job.chat_template_kwargs,
        context=plan.context,
        window=read_json(folders["reference"] / "probes.json")["window"],
        versions={"edgeproof": version("edgeproof"), **versions(recipe.format)},
        runtime=dict(FORMATS[recipe.format].oldest),
        gates=job.gates.model_dump(mode="json"),
        changed_limits=job.gates.changed_from(BUDGETS[recipe.budget]),
        status="failed" if reason else "passed",
        reason=reason,
        warnings=(*warnings, *_waived(job, checks)),
        task=task,
        checks=tuple(checks),
        metrics=metrics,
        kl_by_position=series[0] if series else (),
        samples=evidence.samples,
        example=evidence.example,
        serving=evidence.serving,
        quantization=quantization,
        files={},
    )


def _limits_to_apply(job: Job) -> Gates:
    """Its gates, less those that `verify` took from a manifest without the rows that they need."""
    gates = job.gates
    if not job.task:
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


def _gone(folder: Path) -> Usage:
    raise EdgeproofError(
        f"The cached {folder.parent.name} stage was removed during the run. Run again."
    )
