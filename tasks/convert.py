"""From a checkpoint to a folder with a verdict."""

from edgeproof.checkpoint import source
from edgeproof.outcome import Outcome
from edgeproof.stages import package as packaging
from edgeproof.stages.machine import Machine
from edgeproof.stages.mending.search import Made
from edgeproof.stages.records import JobPlan
from edgeproof.stages.rows import check_original
from edgeproof.stages.table import STAGES
from edgeproof.tasks import JobTask, task
from edgeproof.workspace import Entry

JOB = "{plan.job.name} · {plan.job.recipe.name}"


@task(f"download · {JOB}")
def download(plan: JobPlan, machine: Machine) -> None:
    machine.begin(plan.job, "download")
    source.download(plan.checkpoint, machine.workspace)


def _task_for(stage: str) -> JobTask[[JobPlan, Machine], Entry]:
    @task(f"{stage} · {JOB}", stage)
    def run(plan: JobPlan, machine: Machine) -> Entry:
        entry = machine.run_stage(stage, plan)
        if stage == "answers":  # Now, and not after minutes of quantising.
            check_original(plan.job, entry.folder)
        return entry

    return run


STAGE_TASKS = {stage: _task_for(stage) for stage in STAGES}


@task(f"attempt {{number}} · {JOB} · {{remedy}}")
def attempt(plan: JobPlan, machine: Machine, number: int, remedy: str) -> None:
    """Marks where a remedy's stages start."""
    machine.begin(plan.job, f"attempt {number}, with {remedy}")


@task(f"package · {JOB}")
def package(plan: JobPlan, machine: Machine, made: Made) -> Outcome:
    machine.begin(plan.job, "package")
    return packaging.package(made.plan, made.outcome.but(job=plan.job), machine.workspace)
