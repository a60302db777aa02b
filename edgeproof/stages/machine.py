"""What the jobs of one run share on one machine, and the loop that runs their stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import Event

from edgeproof.config.pipeline import MAX_JOBS, Job
from edgeproof.errors import EdgeproofError
from edgeproof.process.admission import Capacity, machine_memory
from edgeproof.stages.plan import JobPlan
from edgeproof.workspace import Entry, Workspace

Progress = Callable[[str, str, str], None]
"""Called with a model, a recipe and the step that their job is starting."""
WHOLE = Capacity(memory_bytes=machine_memory(), parallel=MAX_JOBS)


@dataclass(frozen=True)
class Machine:
    workspace: Workspace
    progress: Progress | None = None
    capacity: Capacity = WHOLE
    sharers: int = 1
    """How many jobs divide the cores between them."""
    stopping: Event = field(default_factory=Event)

    def begin(self, job: Job, step: str) -> None:
        if self.stopping.is_set():
            raise EdgeproofError(f"The run was stopped before {step}.")
        if self.progress:
            self.progress(job.model, job.recipe.name, step)

    def run_stages(self, plan: JobPlan, run: Callable[[str], Entry]) -> Iterator[Entry]:
        for stage in plan.stages:
            self.begin(plan.job, stage)
            yield run(stage)


def stages_to_run(plan: JobPlan, workspace: Workspace) -> tuple[str, ...]:
    return tuple(stage for stage, key in plan.stage_keys.items() if not workspace.find(stage, key))
