"""A parent run for each pipeline run, and a child for each job."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from edgeproof.config.pipeline import Job
from edgeproof.config.scoring import Function
from edgeproof.errors import EdgeproofError
from edgeproof.outcome import Outcome
from edgeproof.publish.figures import changes
from edgeproof.publish.smallest import conclusion, is_sweep, succeeded
from edgeproof.records.manifest import MANIFEST, REPORT, Attempt
from edgeproof.text.names import printable
from edgeproof.text.redact import redact, without_credentials
from edgeproof.tracking import owner
from edgeproof.tracking.chart import thinned
from edgeproof.tracking.connection import (
    artifact_root,
    connect,
    explained,
    is_local,
    is_server,
    tracking_uri,
)
from edgeproof.tracking.registry import Registry
from edgeproof.tracking.report import job_report, run_report, sweep_plots
from edgeproof.workspace import Workspace

PARENT = "mlflow.parentRunId"
NOTE = "mlflow.note.content"
HOST = "edgeproof.host"
PROCESS = "edgeproof.process"
LONGEST_VALUE = 5000
WORKFLOW = "workflowType=machine_learning"
"""Without this, the UI opens on traces, of which there are none."""


class Tracker:
    """Holds no run's state, so threads can share one and another process can finish its runs."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.uri = tracking_uri(workspace)
        # Two processes that both found the database empty would both migrate it.
        with explained(self.uri), workspace.lock("mlflow"):
            self.client = connect(self.uri)
            self.experiment = self._experiment()
            self.registry = Registry(self.client, workspace)
            if self.registry.stock:
                with explained(self.registry.uri):
                    self.client.search_registered_models(max_results=1)
            for run in self._running(HOST, owner.this_host()):
                if not owner.is_alive(run.data.tags[PROCESS]):
                    self.abandon(run.info.run_id)

    def start(self, name: str, tags: Mapping[str, str]) -> str:
        tags = {key: _value(value) for key, value in tags.items()}
        return self._create(name, tags | {HOST: owner.this_host(), PROCESS: owner.this_process()})

    def start_job(self, parent: str, job: Job) -> str:
        recipe = job.recipe.model_dump(mode="json", exclude={"name", "description", "gates"})
        parameters = {
            "model": job.model,
            "base": job.base,
            "name": job.name,
            "recipe": job.recipe.name,
            "context": job.context,
            "targets": [target.to for target in job.targets],
            "evaluation": job.evaluation,
            "task": job.task,
            "prompt_column": list(job.columns.prompt),
            "answer_column": job.columns.answer,
            "scoring_function": job.scoring if isinstance(job.scoring, Function) else None,
            **{f"recipe.{key}": value for key, value in recipe.items()},
            **{f"gates.{key}": value for key, value in job.gates.model_dump(mode="json").items()},
        }
        given = [Param(k, _value(v)) for k, v in parameters.items() if v not in (None, [])]
        run_id = self._create(f"{job.name}, {job.recipe.name}", {PARENT: parent})
        with explained(self.uri):
            self.client.log_batch(run_id, params=given)
        return run_id

    def finish_job(self, run_id: str, outcome: Outcome) -> None:
        """Record the job's figures and attempts, and close it."""
        result = outcome.result()
        points = [(name, 0, value) for name, value in result.metrics.items()]
        if outcome.manifest:
            series = thinned(outcome.manifest.kl_by_position)
            points += [("kl_by_position", at, kl) for at, kl in series]
            points.append(("attempts", 0, len(result.attempts) or 1))
        with explained(self.uri):
            self._log(run_id, points, {}, {})
            for number, attempt in enumerate(result.attempts, start=1):
                self._log_attempt(run_id, outcome.job, number, attempt)
        self.close_job(run_id, outcome)

    def close_job(self, run_id: str, outcome: Outcome) -> None:
        """Record how the job ended, with its files. A sweep does so again for its choice."""
        manifest = outcome.manifest
        files = {REPORT: job_report(outcome)}
        if manifest:
            files[MANIFEST] = redact(manifest.model_dump_json(indent=1))
            samples = [sample.model_dump() for sample in manifest.samples]
            files["samples.json"] = redact(json.dumps(samples, indent=1, ensure_ascii=False))
        with explained(self.uri):
            if outcome.recipe_file:
                recipe = outcome.recipe_file.read_text(encoding="utf-8")
                files[outcome.recipe_file.name] = redact(recipe)
            self._log(run_id, [], _tags_of(outcome), files)
            if outcome.chosen is not False:  # A sweep's other files are not kept.
                self._register(run_id, outcome)
            self._close(run_id, outcome.status == "passed")

    def finish(self, parent: str, outcomes: Sequence[Outcome]) -> None:
        results = [outcome.result() for outcome in outcomes]
        statuses = [result.status for result in results]
        counts = [(status, 0, statuses.count(status)) for status in ("passed", "failed", "error")]
        table = json.dumps([result.model_dump(mode="json") for result in results], indent=1)
        with explained(self.uri):
            name = self.client.get_run(parent).info.run_name
            files = {REPORT: run_report(str(name), outcomes), "results.json": redact(table)}
            tags = {}
            if is_sweep(results):
                files |= sweep_plots(outcomes)
                tags["sweep"] = conclusion(results).headline
            self._log(parent, counts, tags, files)
            self._kill_children(parent)
            self._close(parent, succeeded(results))

    def abandon(self, parent: str) -> None:
        with explained(self.uri):
            self._kill_children(parent)
            if self.client.get_run(parent).info.status == "RUNNING":
                self.client.set_terminated(parent, "KILLED")

    def report_url(self, run_id: str) -> str | None:
        """None unless some UI serves the store."""
        ui = os.environ.get("EDGEPROOF_MLFLOW_UI") or (self.uri if is_server(self.uri) else None)
        if not ui:
            return None
        page = f"{self._route(run_id)}/artifacts/{REPORT}?{WORKFLOW}"
        return f"{without_credentials(ui).rstrip('/')}/{page}"

    @property
    def runs_page(self) -> str:
        return f"#/experiments/{self.experiment}/runs?{WORKFLOW}"

    def _route(self, run_id: str) -> str:
        return f"#/experiments/{self.experiment}/runs/{run_id}"

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "edgeproof"
        experiment = self.client.get_experiment_by_name(name)
        if not experiment:
            # A server chooses where artifacts go. A bare database would choose ./mlruns.
            location = artifact_root(self.workspace).as_uri() if is_local(self.uri) else None
            try:
                return str(self.client.create_experiment(name, location))
            except MlflowException:
                experiment = self.client.get_experiment_by_name(name)
                if not experiment:
                    raise
        if experiment.lifecycle_stage != "active":
            raise EdgeproofError(
                f"The MLflow experiment {name} has been deleted. "
                "Restore it, or set MLFLOW_EXPERIMENT_NAME to another name."
            )
        return str(experiment.experiment_id)

    def _create(self, name: str, tags: dict[str, str]) -> str:
        with explained(self.uri):
            run = self.client.create_run(self.experiment, tags=tags, run_name=_value(name)[:250])
        return str(run.info.run_id)

    def _log(
        self,
        run_id: str,
        points: Sequence[tuple[str, int, float | None]],
        tags: Mapping[str, str | None],
        files: Mapping[str, str],
    ) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(
            run_id,
            metrics=[Metric(key, v, now, step) for key, step, v in points if v is not None],
            tags=[RunTag(key, _value(value)) for key, value in tags.items() if value],
        )
        if files:
            with TemporaryDirectory() as folder:
                for name, text in files.items():
                    Path(folder, name).write_text(text, encoding="utf-8", errors="replace")
                self.client.log_artifacts(run_id, folder)

    def _log_attempt(self, job_run: str, job: Job, number: int, attempt: Attempt) -> None:
        """As a run under the job's. It has no tag `status`, so a search for jobs leaves it out."""
        parameters = {
            "model": job.model,
            "name": job.name,
            "recipe": job.recipe.name,
            "attempt": number,
            **{f"changes.{key}": value for key, value in attempt.changes.items()},
        }
        tags = {
            "attempt.status": attempt.status,
            "attempt.final": str(attempt.final).lower(),
            "attempt.remedy": attempt.remedy or "none",
            "attempt.reason": attempt.reason,
        }
        run_id = self._create(f"{job.name}, {job.recipe.name}, attempt {number}", {PARENT: job_run})
        self.client.log_batch(run_id, params=[Param(k, _value(v)) for k, v in parameters.items()])
        self._log(run_id, [(name, 0, value) for name, value in attempt.metrics.items()], tags, {})
        self._close(run_id, attempt.status == "passed")

    def _register(self, run_id: str, outcome: Outcome) -> None:
        if not (outcome.folder and outcome.manifest and outcome.manifest.status == "passed"):
            return
        published = bool(outcome.published)
        version = self.registry.register(run_id, outcome.folder, outcome.manifest, published)
        if not version:
            return
        tags = {"model_version": f"models:/{version.name}/{version.version}"}
        if version.run_id != run_id:
            link = f"{self._route(str(version.run_id))}/artifacts"
            tags[NOTE] = f"The model's files are in [the run that first made them]({link})."
        self._log(run_id, [], tags, {})

    def _close(self, run_id: str, passed: bool) -> None:
        self.client.set_terminated(run_id, "FINISHED" if passed else "FAILED")

    def _kill_children(self, parent: str) -> None:
        for run in self._running(PARENT, parent):
            self._kill_children(run.info.run_id)
            self.client.set_terminated(run.info.run_id, "KILLED")

    def _running(self, tag: str, value: str) -> list[Run]:
        query = f"attributes.status = 'RUNNING' and tags.`{tag}` = '{value}'"
        return list(self.client.search_runs([self.experiment], query))


def _tags_of(outcome: Outcome) -> dict[str, str | None]:
    result = outcome.result()
    releases = (each.release for each in result.published if each.state != "held back")
    tags = {
        "status": result.status,
        "cached": str(result.cached).lower(),
        "reason": result.reason,
        "scoring": result.scoring,
        "release": ", ".join(releases),
        "published": ", ".join(outcome.published),
    }
    if result.chosen is not None:
        tags["chosen"] = str(result.chosen).lower()
    if result.advice:
        tags |= {"advice": result.advice.text, "next_command": result.advice.command}
    if outcome.manifest:
        manifest = outcome.manifest
        tags |= {"revision": manifest.source.revision, "context": str(manifest.context)}
    for attempt in result.attempts:
        if attempt.final:
            tags["changes"] = changes(attempt.changes)
    return tags


def _value(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return printable(redact(text)).encode(errors="replace").decode()[:LONGEST_VALUE]
