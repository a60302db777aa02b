"""Run one stage of a job, unless the workspace has its output already."""

from pathlib import Path

from edgeproof.errors import Crash, EdgeproofError, InputError
from edgeproof.formats import FORMATS
from edgeproof.process.children import Children
from edgeproof.process.count import OnCount
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.records.manifest import DIRECT, FALLBACK
from edgeproof.stages.footprint import peak_memory
from edgeproof.stages.inputs import unchanged
from edgeproof.stages.keys import key_of
from edgeproof.stages.records import EVIDENCE, JobPlan, StageInput
from edgeproof.stages.route import choose_route, trace_error_in
from edgeproof.stages.table import STAGES
from edgeproof.workspace import Entry, Usage, Workspace

CHILDREN = Children("edgeproof.stages.compute:perform")


def run_stage(
    stage: str,
    plan: JobPlan,
    workspace: Workspace,
    sharers: int = 1,
    on_count: OnCount | None = None,
) -> Entry:
    key = plan.stage_keys[stage]
    needs = needs_of(stage, plan)
    given = StageInput(
        stage=stage,
        gate=STAGES[stage].gate,
        plan=plan,
        inputs={name: workspace.place(name, needs[name]) for name in needs},
        tools=workspace.folder("tools"),
        sharers=sharers,
    )
    log = workspace.folder("logs") / f"{stage}-{key}.log"

    def build(folder: Path) -> Usage:
        files = {} if STAGES[stage].before_download else plan.files
        try:
            with unchanged(files, workspace):
                usage = CHILDREN.call(stage, given, folder, log, plan.job.timeout_minutes, on_count)
        except Crash as crash:
            if not given.gate:
                raise
            failure = confirm(given.gate, "runs", False, str(crash))
            Evidence(measurements=(failure,)).write(folder / EVIDENCE)
            return Usage()
        log.unlink(missing_ok=True)
        return usage

    try:
        return workspace.make(stage, key, build, needs)
    except OSError as error:
        raise EdgeproofError(
            f"{stage} cannot write to {workspace.root}: {error.strerror}."
        ) from None


def needs_of(stage: str, plan: JobPlan) -> dict[str, str]:
    """The key of each of the job's stages that this one reads."""
    return {name: plan.stage_keys[name] for name in STAGES[stage].needs if name in plan.stage_keys}


def stages_to_run(plan: JobPlan, workspace: Workspace) -> tuple[str, ...]:
    return tuple(
        stage
        for stage, key in plan.stage_keys.items()
        if not workspace.find(stage, key, needs_of(stage, plan))
    )


def only(stage: str, plan: JobPlan) -> JobPlan:
    """A plan for one of the stages that run on demand."""
    return plan.but(stage_keys={stage: key_of(STAGES[stage], plan, {})})


def with_route(plan: JobPlan, workspace: Workspace) -> JobPlan:
    """The plan with its route, and the memory that this takes. No weights are read.

    Until the export has run, a stand-in tells. The route stays None if the config alone does not
    give a model, and an InputError is raised if the recipe cannot take the one that is needed.
    """
    if plan.encoding:
        return plan.but(route=DIRECT)
    recipe = plan.job.recipe
    trace_error = None
    if recipe.route != FALLBACK:
        traced = workspace.find("export", plan.stage_keys["export"])
        try:
            traced = traced or run_stage("route", only("route", plan), workspace)
        except EdgeproofError:
            return plan
        trace_error = trace_error_in(traced.folder)
    route = choose_route(recipe, trace_error)
    memory = peak_memory(plan.checkpoint, recipe, plan.context, route)
    return plan.but(route=route, memory_bytes=memory)


def with_likely_route(plan: JobPlan, workspace: Workspace) -> JobPlan:
    """As `with_route`, but refusing nothing: only a job's own weights may get it refused."""
    if not FORMATS[plan.job.recipe.format].has_fallback:
        return plan
    try:
        return with_route(plan, workspace)
    except InputError:
        return plan
