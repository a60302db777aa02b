"""Work out a job's stages and their keys, and refuse bad input, before any heavy work."""

import os
import shutil
from functools import cache
from pathlib import Path

from edgeproof.checkpoint.credits import credits_of
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.source import resolve
from edgeproof.config.pipeline import Job
from edgeproof.config.scoring import Function
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.outcome import Outcome
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import DIRECT
from edgeproof.stages.context import context_of, long_rope_start
from edgeproof.stages.footprint import disk_bytes, peak_memory, settled
from edgeproof.stages.keys import with_keys
from edgeproof.stages.limits import check_limits, limit_warnings
from edgeproof.stages.programs import check_programs, waiving
from edgeproof.stages.records import JobPlan
from edgeproof.stages.route import choose_route
from edgeproof.stages.rows import RowChecks, check_has_files
from edgeproof.stages.suiting import check_suits
from edgeproof.stages.table import trims
from edgeproof.workspace import Workspace


def plan_job(job: Job, checkpoint: Checkpoint, workspace: Workspace) -> JobPlan:
    """A plan that makes the job's artifact and checks it."""
    return with_keys(_without_keys(job, checkpoint, workspace))


def plan_checks(
    job: Job, checkpoint: Checkpoint, workspace: Workspace, artifact: Path, digests: dict[Path, str]
) -> JobPlan:
    """A plan that checks a model file from elsewhere. `digests` are of all that is read with it."""
    plan = _without_keys(job, checkpoint, workspace)
    folder = FORMATS[job.recipe.format].folder_of(artifact)
    contents = {os.path.relpath(path, folder): digest for path, digest in digests.items()}
    return with_keys(
        plan.but(
            artifact=artifact,
            artifact_digest=fingerprint(artifact.name, contents),
            files=plan.files | digests,
        )
    )


def _without_keys(job: Job, checkpoint: Checkpoint, workspace: Workspace) -> JobPlan:
    check_suits(job, checkpoint)
    as_given = job
    checkpoint = checkpoint.but(chat_template_kwargs=job.chat_template_kwargs)
    job = job.but(recipe=settled(checkpoint, job.recipe))
    context = context_of(job, checkpoint)
    return JobPlan(
        job=job,
        as_given=as_given,
        checkpoint=checkpoint,
        context=context,
        memory_bytes=peak_memory(checkpoint, job.recipe, context, DIRECT),
        files=_digests(job, checkpoint, workspace),
        credits=credits_of(checkpoint, job.license),
    )


def _digests(job: Job, checkpoint: Checkpoint, workspace: Workspace) -> dict[Path, str]:
    """The SHA-256 of each of the user's files that the job reads."""
    paths = [file.path for file in job.row_files.values()]
    if isinstance(job.scoring, Function):  # It is in no key, since no stage calls it.
        paths.append(job.scoring.path)
    digests = {path: workspace.digest(path) for path in paths}
    for part in filter(None, (checkpoint, checkpoint.base)):
        digests |= {part.folder / name: digest for name, digest in part.digests.items()}
    return digests


def preflight(jobs: list[Job], workspace: Workspace, here: bool = True) -> list[JobPlan | Outcome]:
    """Each job's plan, or the outcome of one whose model is refused. Raises if all are.

    Unless the jobs run `here`, the machines that run them look for their programs.
    """
    jobs = [waiving(job) for job in jobs]
    for job in jobs:
        FORMATS[job.recipe.format].check_installed()
        if here:
            check_programs(job)
        check_has_files(job)
        choose_route(job.recipe, trace_error=None)

    @cache
    def resolved(model: str, base: str | None) -> Checkpoint | InputError:
        try:
            return resolve(model, workspace, base)
        except InputError as error:
            return error

    sources = [resolved(job.model, job.base) for job in jobs]
    rows = RowChecks()
    row_warnings = [
        rows.warnings(job, source.encoding) if isinstance(source, Checkpoint) else []
        for job, source in zip(jobs, sources, strict=True)
    ]
    planned: list[JobPlan | Outcome] = []
    for job, checkpoint, warnings in zip(jobs, sources, row_warnings, strict=True):
        try:
            if isinstance(checkpoint, InputError):
                raise checkpoint
            plan = plan_job(job, checkpoint, workspace)
            check_limits(plan)
            planned.append(plan.but(warnings=(*_warnings(plan), *warnings)))
        except InputError as error:
            planned.append(Outcome(job=job, error=str(error), refused=True))
    refusals = [each.error or "" for each in planned if isinstance(each, Outcome)]
    if len(refusals) == len(jobs):
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return planned


def _warnings(plan: JobPlan) -> list[str]:
    """The warnings that the checkpoint and the recipe give cause for."""
    recipe = plan.job.recipe
    warnings = list(plan.checkpoint.warnings)
    own = plan.checkpoint.encoding
    if own and plan.context < own.limit:
        warnings.append(
            f"It reads the first {plan.context:,} tokens of a text, and the original reads "
            f"{own.limit:,}. A larger context raises that."
        )
    start = long_rope_start(plan.checkpoint, plan.context)
    if start:
        warnings.append(
            f"A context past {start} tokens takes LongRoPE's long angles from the start, so short "
            "prompts differ a little from transformers'."
        )
    warnings += FORMATS[recipe.format].warnings(dict(recipe))
    warnings += limit_warnings(plan)
    if recipe.kept_tokens and not trims(plan):
        name = plan.checkpoint.name
        warnings.append(f"{name} has no more than {recipe.kept_tokens:,} tokens, so all are kept.")
    if recipe.vocabulary == "auto" and not trims(plan):
        warnings.append(f"It fits {recipe.max_size:g} MB as it is, so all tokens are kept.")
    return warnings


def check_disk(plan: JobPlan, workspace: Workspace) -> None:
    needed = disk_bytes(plan.checkpoint, plan.job.recipe)
    free = shutil.disk_usage(workspace.root).free
    if needed > free:
        raise InputError(
            f"{plan.job.name} needs {needed / 1e9:.2g} GB of disk, and {workspace.root} has "
            f"{free / 1e9:.2g} GB free. Run `edgeproof gc`, or move EDGEPROOF_HOME."
        )
