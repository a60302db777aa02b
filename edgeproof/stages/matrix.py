"""A pipeline's jobs, planned and found fit to run before any heavy work."""

from uuid import uuid4

from edgeproof.config.pipeline import Pipeline
from edgeproof.process.admission import Capacity
from edgeproof.publish.release import check_targets
from edgeproof.stages.execute import CHILDREN
from edgeproof.stages.machine import Machine, Progress
from edgeproof.stages.mending.search import left_to_run
from edgeproof.stages.plan import preflight
from edgeproof.stages.programs import Waivers, lacking, waiving
from edgeproof.stages.records import JobPlan
from edgeproof.stages.sweep import points_of
from edgeproof.workspace import Workspace


class Matrix:
    def __init__(
        self,
        pipeline: Pipeline,
        progress: Progress | None = None,
        force: bool = False,
        waive: Waivers = (),
    ) -> None:
        workspace = Workspace.open()
        self.pipeline = pipeline
        self.points = points_of(pipeline, workspace) if pipeline.sweep else []
        jobs = [point.job for point in self.points] or pipeline.jobs()
        self.jobs = [waiving(job, waive) for job in jobs]
        self.planned = preflight(self.jobs, workspace, here=not pipeline.ray)
        for together in pipeline.jobs_published_together():
            check_targets(together)
        # What is cached here without a program that the job needs, a Ray node may yet check.
        self.uncached = {
            index: plan
            for index, plan in enumerate(self.planned)
            if isinstance(plan, JobPlan)
            and (force or left_to_run(plan, workspace) or lacking(plan.job))
        }
        capacity = Capacity.of(pipeline)
        if pipeline.sweep and not pipeline.parallel:  # Jobs side by side would skew their speeds.
            capacity = capacity.but(parallel=1)
        sharers = capacity.at_once([plan.memory_bytes for plan in self.uncached.values()])
        self.machine = Machine(
            workspace, progress, uuid4().hex if force else None, capacity, sharers
        )
        if self.uncached and not pipeline.ray:
            CHILDREN.warm_up()

    @property
    def title(self) -> str:
        """The pipeline's name if it was given one, and otherwise what it converts."""
        if "name" in self.pipeline.model_fields_set:
            return self.pipeline.name
        jobs = self.pipeline.jobs()
        models = [job.name for job in jobs]
        recipes = [job.recipe.name for job in jobs]
        return f"{'Sweep of ' if self.points else ''}{_listed(models)} × {_listed(recipes)}"


def _listed(names: list[str]) -> str:
    first, *others = dict.fromkeys(names)
    return f"{first} and {len(others)} more" if len(others) > 2 else ", ".join([first, *others])
