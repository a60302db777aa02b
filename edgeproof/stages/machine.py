"""What the jobs of one run share on one machine, and the loop that runs their stages."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event

from edgeproof.config.pipeline import MAX_JOBS, Job
from edgeproof.errors import EdgeproofError
from edgeproof.process.admission import Capacity, machine_memory
from edgeproof.process.count import Counted
from edgeproof.records.base import fingerprint
from edgeproof.stages.execute import run_stage
from edgeproof.stages.records import JobPlan
from edgeproof.text.names import printable
from edgeproof.workspace import Entry, Usage, Workspace

logger = logging.getLogger(__name__)
Progress = Callable[[str, str, str], None]
"""Called with a model, a recipe and the step that their job is starting."""
WHOLE = Capacity(memory_bytes=machine_memory(), parallel=MAX_JOBS)


@dataclass(frozen=True)
class Machine:
    workspace: Workspace
    progress: Progress | None = None
    forced: str | None = None
    """With `force`, the id of the run, which makes every stage again."""
    capacity: Capacity = WHOLE
    sharers: int = 1
    """How many jobs divide the cores between them."""
    stopping: Event = field(default_factory=Event)

    def check_running(self, step: str) -> None:
        if self.stopping.is_set():
            raise EdgeproofError(f"The run was stopped before {step}.")

    def begin(self, job: Job, step: str) -> None:
        self.check_running(step)
        if self.progress:
            self.progress(job.model, job.recipe.name, step)

    def count(self, job: Job, step: str, share: float) -> None:
        if self.progress:
            self.progress(job.model, job.recipe.name, Counted(step, share))

    def run_stage(self, stage: str, plan: JobPlan) -> Entry:
        count = partial(self.count, plan.job, stage)
        return run_stage(stage, plan, self.workspace, self.sharers, count)

    def run_stages(
        self, plan: JobPlan, stages: list[str], run: Callable[[str], Entry]
    ) -> Iterator[Entry]:
        for stage in stages:
            self.begin(plan.job, stage)
            self.expire(stage, plan.stage_keys[stage])
            yield run(stage)

    def expire(self, stage: str, key: str) -> None:
        """A forced run discards an entry once, however many jobs and processes share it."""

        def discard(_: Path) -> Usage:
            self.workspace.discard(stage, key)
            return Usage()

        if self.forced:
            self.workspace.make("forced", fingerprint(self.forced, stage, key), discard)


def warn(planned: Iterable[object], log: Callable[[str], object] = logger.warning) -> None:
    warnings = (text for plan in planned if isinstance(plan, JobPlan) for text in plan.warnings)
    for text in dict.fromkeys(warnings):
        log(printable(text))
