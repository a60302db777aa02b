"""A flow run's MLflow runs. When MLflow fails, jobs still convert, and end with its error."""

from contextlib import suppress

from prefect.runtime import flow_run

from edgeproof.config.pipeline import Job
from edgeproof.errors import EdgeproofError
from edgeproof.records.outcome import Outcome
from edgeproof.tasks.track import compare, track
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace


class Tracking:
    def __init__(self, workspace: Workspace) -> None:
        self.parent: str | None = None
        self.children: dict[int, str] = {}
        self.outage: str | None = None
        try:
            self.tracker = Tracker(workspace)
        except EdgeproofError as error:
            self.outage = str(error)

    def start(self, name: str) -> None:
        tags = {"prefect.flow_run_id": str(flow_run.id), "prefect.flow_run": str(flow_run.name)}
        try:
            self.parent = None if self.outage else self.tracker.start(name, tags)
        except EdgeproofError as error:
            self.outage = str(error)

    def start_job(self, index: int, job: Job) -> EdgeproofError | None:
        """Returns the reason if the job cannot be recorded."""
        if self.parent is None:
            return EdgeproofError(self.outage)
        try:
            self.children[index] = self.tracker.start_job(self.parent, job)
        except EdgeproofError as error:
            return error
        return None

    def finish_job(self, index: int, outcome: Outcome) -> None:
        track(self.tracker, self.children[index], outcome)

    def finish(self, outcomes: list[Outcome]) -> None:
        if self.parent:
            compare(self.tracker, self.parent, outcomes)

    def abandon(self) -> None:
        if self.parent:
            with suppress(EdgeproofError):  # The reason for stopping is the one to report.
                self.tracker.abandon(self.parent)

    def url(self, index: int | None = None) -> str | None:
        """A job's page, or the parent's."""
        run_id = self.parent if index is None else self.children.get(index)
        return self.tracker.url(run_id) if run_id else None
