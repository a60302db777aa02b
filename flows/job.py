"""One job: download → stages → package on some machine, then publish and track."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Event

from edgeproof.config.pipeline import Job
from edgeproof.errors import EdgeproofError, InputError, describe
from edgeproof.records.outcome import Outcome
from edgeproof.stages.admission import Capacity, admitted
from edgeproof.stages.plan import JobPlan, check_disk, is_cached
from edgeproof.tasks.convert import download, package, stage_task
from edgeproof.tasks.publish import publish
from edgeproof.text.redact import redact
from edgeproof.workspace import Entry, Workspace

OnStage = Callable[[Job, str], None]


@dataclass(frozen=True)
class Machine:
    """What the jobs of one run share on one machine."""

    workspace: Workspace
    capacity: Capacity
    on_stage: OnStage | None = None
    sharers: int = 1
    """How many jobs divide the cores between them."""
    stopping: Event = field(default_factory=Event)

    def begin(self, job: Job, stage: str) -> None:
        if self.stopping.is_set():
            raise EdgeproofError(f"The run was stopped before {stage}.")
        if self.on_stage:
            self.on_stage(job, stage)


def convert(plan: JobPlan, machine: Machine) -> Outcome:
    job, workspace = plan.job, machine.workspace
    entries: list[Entry] = []
    try:
        if not is_cached(plan, workspace):
            with admitted(plan.memory_bytes, machine.capacity, workspace, machine.stopping):
                check_disk(plan, workspace)
                machine.begin(job, "download")
                download(plan, workspace)
                for stage in plan.stages:
                    machine.begin(job, stage)
                    entries.append(stage_task(stage)(plan, workspace, machine.sharers))
        machine.begin(job, "package")
        return package(plan, workspace, entries)
    except Exception as error:
        usage = {entry.stage: entry.usage for entry in entries}
        return failed(Outcome(job=job, usage=usage, refused=isinstance(error, InputError)), error)


def release(outcome: Outcome, machine: Machine) -> Outcome:
    """Publish a passed artifact. A target that fails does not hold back the others."""
    job, folder = outcome.job, outcome.folder
    if outcome.status != "passed" or folder is None:
        return outcome
    for target in job.targets:
        try:
            machine.begin(job, "publish")
            outcome = outcome.but(published=(*outcome.published, publish(job, folder, target)))
        except Exception as error:
            outcome = failed(outcome, error)
    return outcome


def failed(outcome: Outcome, error: Exception) -> Outcome:
    """The outcome with this error added to what was already wrong with it."""
    message = redact(describe(error))
    earlier = outcome.result().reason or ""
    return outcome.but(error=earlier if message in earlier else f"{earlier} {message}".strip())
