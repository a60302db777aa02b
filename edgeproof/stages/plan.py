"""Work out a job's stages and their keys, and refuse bad input, before any heavy work."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.credits import credits_of
from edgeproof.checkpoint.source import Checkpoint, resolve
from edgeproof.config.pipeline import DEFAULT_CONTEXT, Job
from edgeproof.config.recipe import Recipe
from edgeproof.config.scoring import Function
from edgeproof.data.task import task_tools
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.records.base import Record, fingerprint
from edgeproof.records.outcome import Outcome
from edgeproof.stages.footprint import calibration_tokens, disk_bytes, peak_memory
from edgeproof.stages.keys import code, versions
from edgeproof.stages.programs import check_programs, waiving
from edgeproof.stages.route import choose_route
from edgeproof.stages.rows import RowChecks, check_has_files
from edgeproof.workspace import Workspace

CHECKS = ("parity", "long-context", "generation", "runtime")
GATES = ("vocabulary", *CHECKS, "task")
"""Every job has the checks. One with a trimmed vocabulary or a task has that gate too."""
TRIMMER = ("vocabulary", "stages/trim.py", "checks", "data")
CHECKER = ("checks", "data", "records/evidence.py", "records/task.py")
SAMPLER = ("quantize/calibration.py", "quantize/seeds.json", "data")
SECOND = "formats/fallback"
QUANTIZER = ("graph", "quantize", "config/gates.py", "checks/divergence.py", SECOND)
NOT_IN_THE_WEIGHTS = {"name", "description", "gates", "calibration"} | {
    key for traits in FORMATS.values() for key in traits.layout_keys
}


class JobPlan(Record):
    job: Job
    checkpoint: Checkpoint
    context: int
    stage_keys: dict[str, str]
    """Each stage's key in the workspace, in the order that they run."""
    memory_bytes: int
    files: dict[Path, str] = {}  # noqa: RUF012
    """The digest of each of the user's files that the keys stand for."""
    warnings: tuple[str, ...] = ()
    credits: dict[str, Any] = {}  # noqa: RUF012
    """The licence and origin that a file may carry."""

    @property
    def stages(self) -> list[str]:
        return list(self.stage_keys)


def plan_job(
    job: Job, checkpoint: Checkpoint, workspace: Workspace, artifact: str | None = None
) -> JobPlan:
    """With the digest of an `artifact` that exists already, only its checks are planned."""
    checkpoint = checkpoint.but(chat_template_kwargs=job.chat_template_kwargs)
    recipe = job.recipe.but(calibration_tokens=calibration_tokens(checkpoint, job.recipe))
    job, context, traits = job.but(recipe=recipe), _context(job, checkpoint), FORMATS[recipe.format]
    credits = credits_of(checkpoint, job.license)
    loader = code("checkpoint", "stages/compute.py")
    source = fingerprint(checkpoint.key, versions(), loader, _long_rope(checkpoint, context))
    package = f"formats/{traits.package}"
    writer = (
        versions(recipe.format),
        code(package, SECOND, "checks/token_ids.py", "checks/probes"),
    )
    rows = (recipe.calibration, job.evaluation, job.task)
    files = {path: workspace.digest(path) for path in rows if path}
    text, evaluation, task = (path and (path.name, files[path], job.columns) for path in rows)
    if isinstance(job.scoring, Function):  # It is in no key, since no stage calls it.
        files[job.scoring.path] = workspace.digest(job.scoring.path)
    for part in filter(None, (checkpoint, checkpoint.base)):
        files |= {part.folder / name: digest for name, digest in part.digests.items()}
    keys, whole, checks = {}, source, code(*CHECKER)
    if any(rows):
        keys["rows"] = fingerprint(whole, context, code("data"), text, evaluation, task)
    if trims(recipe, checkpoint):
        choice = artifact or (recipe.vocabulary, recipe.languages, text)
        source = keys["trim"] = fingerprint(whole, choice, code(*TRIMMER))
        judged = (recipe.languages, text, evaluation, task, task and context)
        keys["vocabulary"] = fingerprint(source, checks, judged)
    if not artifact:
        keys["export"] = fingerprint(source, context, code("graph"))
    keys["reference"] = fingerprint(source, context, checks)
    if task:
        keys["answers"] = fingerprint(whole, context, checks, task)
    if not artifact:
        if recipe.calibrated:
            sample = (text, recipe.calibration_tokens, recipe.seed)
            keys["calibrate"] = fingerprint(source, sample, code(*SAMPLER))
        if recipe.quantized:
            settings = recipe.model_dump(exclude=NOT_IN_THE_WEIGHTS)
            settings["methods"] = sorted(set(recipe.methods))
            quantizer = (code(*QUANTIZER), writer)
            keys["quantize"] = fingerprint(
                keys["export"], keys.get("calibrate"), settings, quantizer
            )
        layout = recipe.model_dump(include={"format", "route", *traits.layout_keys})
        if traits.named_files:
            layout |= {"name": job.name, "credits": credits}
        if traits.serves_chats:
            layout["tools"] = json.dumps(task_tools(job.task_file))  # Their keys' order counts.
        artifact = keys["lower"] = fingerprint(keys["export"], keys.get("quantize"), layout, writer)
    # Rows that calibration has seen are not scored.
    extras: dict[str, object] = {"parity": evaluation and (evaluation, text), "task": (task, text)}
    extras["runtime"] = (sorted(traits.missing_runtimes()), traits.serves_chats and task)
    for stage in (*CHECKS, "task") if task else CHECKS:
        keys[stage] = fingerprint(keys["reference"], artifact, writer, extras.get(stage))
    memory = peak_memory(checkpoint, recipe, context)
    return JobPlan(
        job=job,
        checkpoint=checkpoint,
        context=context,
        stage_keys=keys,
        memory_bytes=memory,
        files=files,
        credits=credits,
    )


def preflight(jobs: list[Job], workspace: Workspace, here: bool = True) -> list[JobPlan | Outcome]:
    """A refused model fails its own jobs. It stops the run only when no other job is left.

    Unless the jobs run `here`, the machines that run them look for their programs.
    """
    jobs = [waiving(job) for job in jobs]
    for job in jobs:
        FORMATS[job.recipe.format].check_installed()
        if here:
            check_programs(job)
        check_has_files(job)
        choose_route(job.recipe, None)
    rows = RowChecks()
    for job in jobs:
        rows.warnings(job)
    checkpoints: dict[tuple[str, str | None], Checkpoint | InputError] = {}
    planned: list[JobPlan | Outcome] = []
    for job in jobs:
        try:
            if (source := (job.model, job.base)) not in checkpoints:
                checkpoints[source] = resolve(job.model, workspace, job.base)
            checkpoint = checkpoints[source]
            if isinstance(checkpoint, InputError):
                raise checkpoint
            warnings = (
                *checkpoint.warnings,
                *_long_rope(checkpoint, _context(job, checkpoint)),
                *FORMATS[job.recipe.format].warnings(dict(job.recipe)),
                *_untrimmed(job.recipe, checkpoint),
                *rows.warnings(job),
            )
            planned.append(plan_job(job, checkpoint, workspace).but(warnings=warnings))
        except InputError as error:
            checkpoints.setdefault(source, error)
            planned.append(Outcome(job=job, error=str(error), refused=True))
    refusals = [each.error or "" for each in planned if isinstance(each, Outcome)]
    if len(refusals) == len(jobs):
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return planned


def trims(recipe: Recipe, checkpoint: Checkpoint) -> bool:
    rows = checkpoint.text_config().get("vocab_size") or math.inf
    return bool(recipe.vocabulary and recipe.vocabulary < rows)


def _untrimmed(recipe: Recipe, checkpoint: Checkpoint) -> list[str]:
    if not recipe.vocabulary or trims(recipe, checkpoint):
        return []
    return [f"{checkpoint.name} has no more than {recipe.vocabulary:,} tokens, so all are kept."]


def check_disk(plan: JobPlan, workspace: Workspace) -> None:
    needed = disk_bytes(plan.checkpoint, plan.job.recipe)
    free = shutil.disk_usage(workspace.root).free
    if needed > free:
        raise InputError(
            f"{plan.job.name} needs {needed / 1e9:.2g} GB of disk, and {workspace.root} has "
            f"{free / 1e9:.2g} GB free. Run `edgeproof gc`, or move EDGEPROOF_HOME."
        )


def _context(job: Job, checkpoint: Checkpoint) -> int:
    limit = checkpoint.text_config().get("max_position_embeddings")
    context = job.context or max(128, min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT))
    check_context(context, limit, checkpoint)
    return context


def _long_rope(checkpoint: Checkpoint, context: int) -> list[str]:
    """A warning, if the context changes the model."""
    config = checkpoint.text_config()
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    original = rope.get("original_max_position_embeddings") or context
    if "longrope" not in (rope.get("rope_type"), rope.get("type")) or context <= original:
        return []
    return [
        f"A context past {original} tokens takes LongRoPE's long angles from the start, so short "
        "prompts differ a little from transformers'."
    ]


def check_context(context: int, limit: int | None, checkpoint: Checkpoint) -> None:
    if limit and 0 < limit < context:  # A config may give -1 for no limit.
        raise InputError(
            f"context: {context} is beyond the {limit} positions of {checkpoint.name}. "
            f"Set context to {limit} or less."
        )
