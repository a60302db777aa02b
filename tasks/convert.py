"""From a checkpoint to a folder with a verdict."""

from edgeproof.checkpoint import source
from edgeproof.records.outcome import Outcome
from edgeproof.stages import package as packaging
from edgeproof.stages.machine import Machine
from edgeproof.stages.plan import GATES, JobPlan
from edgeproof.stages.rows import check_original
from edgeproof.tasks import Step, step
from edgeproof.workspace import Entry

JOB = "{plan.job.name} · {plan.job.recipe.name}"


@step(f"download · {JOB}")
def download(plan: JobPlan, machine: Machine) -> None:
    machine.begin(plan.job, "download")
    source.download(plan.checkpoint, machine.workspace)


def _stage(name: str) -> Step[[JobPlan, Machine], Entry]:
    @step(f"{name} · {JOB}", name)
    def run(plan: JobPlan, machine: Machine) -> Entry:
        entry = machine.run_stage(name, plan)
        if name == "answers":  # Now, and not after minutes of quantising.
            check_original(plan.job, entry.folder)
        return entry

    return run


rows = _stage("rows")
trim = _stage("trim")
export = _stage("export")
reference = _stage("reference")
answers = _stage("answers")
calibrate = _stage("calibrate")
quantize = _stage("quantize")
lower = _stage("lower")
checks = [_stage(name) for name in GATES]


@step(f"package · {JOB}")
def package(plan: JobPlan, machine: Machine, entries: list[Entry]) -> Outcome:
    machine.begin(plan.job, "package")
    return packaging.package(plan, machine.workspace, entries)
