"""From a checkpoint to a folder with a verdict."""

from functools import cache

from edgeproof.checkpoint import source
from edgeproof.records.outcome import Outcome
from edgeproof.stages import package as packaging
from edgeproof.stages.execute import run_stage
from edgeproof.stages.plan import JobPlan
from edgeproof.tasks import Step, step
from edgeproof.workspace import Entry, Workspace

JOB = "{plan.job.name} · {plan.job.recipe.name}"


@step(task_run_name=f"download · {JOB}")
def download(plan: JobPlan, workspace: Workspace) -> None:
    source.download(plan.checkpoint, workspace)


@cache
def stage_task(stage: str) -> Step[[JobPlan, Workspace, int], Entry]:
    """export, quantize, lower, parity and the rest differ only in their name."""

    @step(name=stage, task_run_name=f"{stage} · {JOB}")
    def run(plan: JobPlan, workspace: Workspace, sharers: int) -> Entry:
        return run_stage(stage, plan, workspace, sharers=sharers)

    return run


@step(task_run_name=f"package · {JOB}")
def package(plan: JobPlan, workspace: Workspace, entries: list[Entry]) -> Outcome:
    return packaging.package(plan, workspace, entries)
