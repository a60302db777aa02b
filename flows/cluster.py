"""Whole jobs on a Ray cluster whose nodes share no disk."""

import signal
import socket
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from edgeproof.config.pipeline import Ray
from edgeproof.errors import EdgeproofError, InputError
from edgeproof.flows.internals import flush
from edgeproof.flows.job import convert
from edgeproof.outcome import Outcome
from edgeproof.records.base import Record, fingerprint
from edgeproof.records.manifest import REPORT
from edgeproof.stages.exchange import Digests, Exchange, Inputs
from edgeproof.stages.execute import with_likely_route
from edgeproof.stages.inputs import unchanged
from edgeproof.stages.keys import code
from edgeproof.stages.machine import Machine
from edgeproof.stages.plan import plan_job
from edgeproof.stages.programs import check_programs
from edgeproof.stages.records import JobPlan
from edgeproof.tasks import task
from edgeproof.workspace import Usage, Workspace, files_in

STAGE = "returned"
OUTCOME = "outcome.json"
ARTIFACT = "artifact"
CONNECT_SECONDS = 10


class Returned(Record):
    """What a node sends back."""

    outcome: Outcome
    folder: Digests


@task("on Ray · {inputs.job.name} · {inputs.job.recipe.name}", name="node")
def convert_on_node(inputs: Inputs, location: str, forced: str | None) -> Returned:
    workspace = Workspace.open()
    exchange = Exchange(location, workspace)
    try:
        check_programs(inputs.job, f"the Ray node {socket.gethostname()}")
        with workspace.in_use():
            job, checkpoint = exchange.receive_inputs(inputs)
            plan = plan_job(job, checkpoint, workspace)
            plan = plan.but(as_given=inputs.job, warnings=inputs.warnings)
            # Ray has counted the cores. Admission still guards against runs that are not Ray's.
            outcome = convert(plan, Machine(workspace, forced=forced))
            folder = exchange.send(files_in(outcome.folder)) if outcome.folder else {}
    except Exception as error:
        outcome = Outcome(job=inputs.job).failed(error)
        folder = {}
    flush(CONNECT_SECONDS)  # Ray may end this process once we return.
    return Returned(outcome=outcome, folder=folder)


class Cluster:
    def __init__(self, settings: Ray, machine: Machine) -> None:
        self.settings = settings
        self.machine = machine
        self.exchange = Exchange(settings.exchange, machine.workspace)
        self.runner: Any = None
        self.outage = EdgeproofError("A cached job was removed during the run. Run again.")

    def connect(self, plans: Iterable[JobPlan], stack: ExitStack) -> None:
        """Only if some job has not come back from it before."""
        returned = (self.machine.workspace.find(STAGE, _key(plan)) for plan in plans)
        try:
            if self.machine.forced or not all(returned):
                self.runner = self._connect(stack)
        except EdgeproofError as error:
            self.outage = error

    def convert(self, plan: JobPlan) -> Outcome:
        def keep(folder: Path) -> Usage:
            # A Hub model's files are fetched by the node, and never by this machine.
            local = {path: digest for path, digest in plan.files.items() if path.exists()}
            with unchanged(local, self.machine.workspace):
                returned = self._run(plan)
            error = returned.outcome.error
            if error:
                raise InputError(error) if returned.outcome.refused else EdgeproofError(error)
            returned.outcome.write(folder / OUTCOME)
            return self.exchange.fetch(returned.folder, folder / ARTIFACT)

        try:
            self.machine.expire(STAGE, _key(plan))
            entry = self.machine.workspace.make(STAGE, _key(plan), keep)
            outcome = Outcome.read(entry.folder / OUTCOME)
        except Exception as error:
            return Outcome(job=plan.job).failed(error)
        folder = entry.folder / ARTIFACT
        cached = entry.cached or outcome.cached
        return outcome.but(
            job=plan.job,
            folder=folder,
            report=folder / REPORT,
            recipe_file=outcome.recipe_file and folder / outcome.recipe_file.name,
            cached=cached,
        )

    def _run(self, plan: JobPlan) -> Returned:
        if self.runner is None:
            raise self.outage
        import ray
        from prefect_ray.context import remote_options

        cpus = self.settings.cpus
        memory = with_likely_route(plan, self.machine.workspace).memory_bytes
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(n.get("CPU", 0) >= cpus and n.get("memory", 0) >= memory for n in nodes):
            raise InputError(
                f"No Ray node has the {cpus} CPUs and {memory / 1e9:.3g} GB that this job needs. "
                "Add a larger node, or lower ray.cpus or the context."
            )
        self.machine.begin(plan.job, "ray")
        inputs = self.exchange.send_inputs(plan.as_given, plan.checkpoint).but(
            warnings=plan.warnings
        )
        with remote_options(num_cpus=cpus, memory=memory):
            location = self.settings.exchange
            forced = self.machine.forced
            parameters = {"inputs": inputs, "location": location, "forced": forced}
            future = self.runner.submit(convert_on_node.task, parameters)
        while not ray.wait([future.wrapped_future], timeout=0.5)[0]:
            if self.machine.stopping.is_set():
                ray.cancel(future.wrapped_future, force=True)
                raise EdgeproofError("The run was stopped.")
        returned: Returned = future.result()
        return returned

    def _connect(self, stack: ExitStack) -> Any:
        address = self.settings.address
        try:
            from prefect_ray import RayTaskRunner
        except ImportError:
            raise InputError(
                "ray: install edgeproof with its [ray] extra to use a cluster."
            ) from None
        # As an argument of its own, "auto" would start a new cluster when it finds none.
        options = {"address": address, "log_to_driver": False, "logging_level": "critical"}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            if address != "auto":  # Ray itself retries for many minutes.
                head = urlsplit(address if "://" in address else f"//{address}")
                socket.create_connection((head.hostname, head.port or 0), CONNECT_SECONDS).close()
            return stack.enter_context(RayTaskRunner(init_kwargs=options))
        except (OSError, ValueError, RuntimeError) as error:
            raise EdgeproofError(
                f"ray.address: cannot join a cluster at {address}: {error}. "
                "Start one with `ray start --head`, and give its host:port."
            ) from None
        finally:
            # Ray takes SIGTERM over, and that is how Prefect cancels a run.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)


def _key(plan: JobPlan) -> str:
    """Everything that shapes the finished folder."""
    job = plan.job.model_dump(mode="json", exclude={"targets", "timeout_minutes"})
    source = (plan.checkpoint.name, plan.checkpoint.revision)
    packager = code("edgeproof.stages")
    files = list(plan.files.values())  # A scoring function is among them, and in no stage's key.
    return fingerprint(plan.stage_keys, job, source, files, plan.warnings, packager)
