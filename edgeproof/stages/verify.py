"""Put an artifact from anywhere through the checks."""

from functools import partial
from pathlib import Path

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.source import download, resolve
from edgeproof.config import document
from edgeproof.config.gates import Gates
from edgeproof.config.pipeline import LEAST_CONTEXT, Job, Model, Pipeline
from edgeproof.config.recipe import RECIPES
from edgeproof.errors import Crash, EdgeproofError, InputError
from edgeproof.formats.intact import manifest_of
from edgeproof.formats.locate import locate
from edgeproof.formats.traits import Traits
from edgeproof.outcome import Outcome
from edgeproof.publish.card import CARD
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.records.manifest import DEFAULT_KIND, Manifest
from edgeproof.stages.execute import CHILDREN, only
from edgeproof.stages.inputs import unchanged
from edgeproof.stages.judging import judged
from edgeproof.stages.machine import Machine, warn
from edgeproof.stages.mending.advice import advised_on_file
from edgeproof.stages.mending.search import Made, decided
from edgeproof.stages.plan import plan_checks
from edgeproof.stages.programs import Waivers, check_programs, waivers, waiving
from edgeproof.stages.records import DECLARED_CONTEXT, JobPlan
from edgeproof.stages.reports import stored_report
from edgeproof.stages.rows import check_has_task, check_rows
from edgeproof.tracking.report import job_report
from edgeproof.vocabulary.shipped import trimmed_for, trimmed_size
from edgeproof.workspace import Entry, Workspace


def verify_artifact(
    path: Path,
    reference: Model,
    budget: str | None,
    context: int | None,
    machine: Machine,
    waive: Waivers = (),
) -> Outcome:
    workspace = machine.workspace
    traits, file = locate(path)
    folder = traits.folder_of(file)
    manifest, manifest_folder = manifest_of(file, folder)
    job = _job(reference, traits, manifest, budget, context, waivers(waive))
    traits.check_installed()
    check_programs(job)
    check_has_task(reference)
    checkpoint = resolve(job.model, workspace, job.base)
    check_rows(job, checkpoint.encoding)
    _check_same_kind(path, manifest, checkpoint)
    size = None if checkpoint.encoding else trimmed_size(folder, manifest, checkpoint)
    languages = trimmed_for(manifest) if size else ()
    job = job.but(recipe=job.recipe.but(vocabulary=size, languages=languages))
    digests = {each: workspace.digest(each) for each in traits.files_read(file)}

    def planned(job: Job) -> JobPlan:
        plan = plan_checks(job, checkpoint, workspace, file, digests)
        return plan.but(warnings=checkpoint.warnings)

    entries: dict[str, Entry] = {}

    def checked(plan: JobPlan) -> Made:
        new = [stage for stage in plan.stages if stage not in entries]
        entries.update(zip(new, _run(plan, new, machine), strict=True))
        intact = _intact(manifest, (manifest_folder, folder), workspace) if manifest else None
        return Made(plan, judged(plan, list(entries.values()), file, intact))

    plan = planned(job)
    warn([plan])
    CHILDREN.warm_up()
    try:
        with workspace.in_use():
            machine.begin(job, "download")
            download(checkpoint, workspace)
            if job.context is None and traits.declares_context and not plan.encoding:
                plan = planned(job.but(context=_declared_context(plan, machine)))
            with unchanged(digests, workspace):  # Even if every stage is cached.
                outcome = advised_on_file(decided(plan, checked).outcome)
            # It is kept in the workspace, since the artifact's folder is not ours.
            report = stored_report(job_report(outcome.but(cached=False)), workspace)
            return outcome.but(folder=path, report=report)
    except InputError:
        raise
    except EdgeproofError as error:
        return Outcome(job=job, folder=path, error=str(error))


def _check_same_kind(path: Path, manifest: Manifest | None, checkpoint: Checkpoint) -> None:
    kind = checkpoint.encoding.kind if checkpoint.encoding else DEFAULT_KIND
    if manifest and manifest.kind != kind:
        raise InputError(
            f"{path} is a {manifest.kind} model, and {checkpoint.name} is a {kind} one. Give the "
            "model that it was made from."
        )


def _job(
    reference: Model,
    traits: Traits,
    manifest: Manifest | None,
    budget: str | None,
    context: int | None,
    waived: tuple[str, ...],
) -> Job:
    recipe = {
        "name": traits.name,
        "format": traits.name,
        "bits": min(RECIPES[traits.name].BITS),
        "budget": budget or "4bit",
    }
    gates = Gates()
    if manifest:
        recipe = {key: manifest.recipe[key] for key in recipe}
        gates = document.validate(Gates, manifest.gates)
        required = tuple(name for name in gates.require or () if name not in waived)
        if budget:  # Its limits take the place of those that the artifact was made under.
            recipe["budget"] = budget
            gates = Gates()
        gates = gates.but(require=required, waive=())  # Only who verifies it can waive.
    settings = {"models": reference, "recipes": recipe, "gates": gates}
    settings["chat_template_kwargs"] = manifest.chat_template_kwargs if manifest else {}
    # An encoder's own limit may be under the least that a job can ask for.
    context = context or (max(manifest.context, LEAST_CONTEXT) if manifest else None)
    (job,) = document.validate(Pipeline, settings | {"context": context}).jobs()
    return waiving(job, waived)


def _run(plan: JobPlan, stages: list[str], machine: Machine) -> list[Entry]:
    return list(machine.run_stages(plan, stages, partial(machine.run_stage, plan=plan)))


def _declared_context(plan: JobPlan, machine: Machine) -> int:
    """What the file says it holds, as far as the original has positions."""
    try:
        (entry,) = _run(only("inspect", plan), ["inspect"], machine)
    except Crash:
        return plan.context
    declared = int((entry.folder / DECLARED_CONTEXT).read_text())
    if declared < LEAST_CONTEXT:
        raise InputError(
            f"{plan.artifact} has a context of {declared}, and the checks need {LEAST_CONTEXT} "
            "or more."
        )
    limit: int = plan.checkpoint.text_config().get("max_position_embeddings") or 2**20
    return min(declared, limit)


def _intact(manifest: Manifest, folders: tuple[Path, ...], workspace: Workspace) -> Evidence:
    def matches(name: str) -> bool:
        paths = [folder / name for folder in folders if (folder / name).is_file()]
        return bool(paths) and workspace.digest(paths[0]) == manifest.files[name].sha256

    # The card is its owner's to edit or delete.
    changed = [name for name in manifest.files if name != CARD and not matches(name)]
    fault = f"{', '.join(changed)} changed after the manifest was written"
    return Evidence(
        measurements=(confirm("runtime", "files match the manifest", not changed, fault),)
    )
