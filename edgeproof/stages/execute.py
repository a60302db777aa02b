"""Run one stage of a job, unless the workspace has its output already."""

from pathlib import Path

from edgeproof.errors import Crash, EdgeproofError
from edgeproof.process.children import Children
from edgeproof.process.count import OnCount
from edgeproof.records.base import Record, fingerprint
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.records.manifest import Route
from edgeproof.stages.inputs import unchanged
from edgeproof.stages.keys import code, versions
from edgeproof.stages.package import EVIDENCE
from edgeproof.stages.plan import GATES, JobPlan
from edgeproof.stages.route import choose_route, obstacle_in
from edgeproof.workspace import Entry, Usage, Workspace

CHILDREN = Children("edgeproof.stages.compute:perform")


class StageInput(Record):
    """A stage, with the folders of the stages before it."""

    stage: str
    plan: JobPlan
    inputs: dict[str, Path]
    tools: Path
    artifact: Path | None
    """A model file from elsewhere, to check in place of the one that `lower` makes."""
    sharers: int = 1
    """How many jobs divide the cores between them."""


def run_stage(
    stage: str,
    plan: JobPlan,
    workspace: Workspace,
    artifact: Path | None = None,
    sharers: int = 1,
    on_count: OnCount | None = None,
) -> Entry:
    inputs = {name: workspace.place(name, key) for name, key in plan.stage_keys.items()}
    given = StageInput(
        stage=stage,
        plan=plan,
        inputs=inputs,
        tools=workspace.folder("tools"),
        artifact=artifact,
        sharers=sharers,
    )
    log = workspace.folder("logs") / f"{stage}-{plan.stage_keys[stage]}.log"

    def build(folder: Path) -> Usage:
        # That stage runs before the weights are downloaded.
        files = {} if stage == "foresee" else plan.files
        try:
            with unchanged(files, workspace):
                usage = CHILDREN.call(stage, given, folder, log, plan.job.timeout_minutes, on_count)
        except Crash as crash:
            if stage not in GATES:
                raise
            # A file that aborts its runtime has failed its check.
            failure = confirm(stage, "runs", False, str(crash))  # type: ignore[arg-type]
            Evidence(measurements=(failure,)).write(folder / EVIDENCE)
            return Usage()
        log.unlink(missing_ok=True)
        return usage

    try:
        return workspace.make(stage, plan.stage_keys[stage], build)
    except OSError as error:
        raise EdgeproofError(
            f"{stage} cannot write to {workspace.root}: {error.strerror}."
        ) from None


def planned_route(plan: JobPlan, workspace: Workspace) -> Route | None:
    """Until the export has run, a stand-in's. None if the config alone does not give a model."""
    recipe, full = plan.job.recipe, plan.checkpoint.full
    if recipe.route == "second":
        return "second"
    if not (entry := workspace.find("export", plan.stage_keys["export"])):
        source = (plan.checkpoint.name, full.digests["config.json"], plan.context)
        key = fingerprint(source, versions(), code("checkpoint", "graph"))
        try:
            entry = run_stage("foresee", plan.but(stage_keys={"foresee": key}), workspace)
        except EdgeproofError:
            return None
    return choose_route(recipe, obstacle_in(entry.folder))
