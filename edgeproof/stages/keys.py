"""A stage's key: its inputs and settings, the code that it can reach, and the libraries."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

import grimp

from edgeproof.formats import FORMATS
from edgeproof.kinds import KINDS
from edgeproof.records.base import fingerprint, sha256
from edgeproof.stages.context import long_rope_start
from edgeproof.stages.records import JobPlan
from edgeproof.stages.table import ROWS, STAGES, Stage

BASE_LIBRARIES = ("torch", "transformers", "tokenizers", "peft")
PACKAGE = Path(__file__).parents[1]
ENTRY = PACKAGE / "stages" / "compute.py"
"""What calls every stage. It imports them all, so it counts without its imports."""


def with_keys(plan: JobPlan) -> JobPlan:
    """The plan with the key of each stage that applies to it."""
    keys: dict[str, str] = {}
    for stage in ROWS:
        if stage.applies(plan):
            keys[stage.name] = key_of(stage, plan, keys)
    return plan.but(stage_keys=keys)


def with_stages(plan: JobPlan, *names: str) -> JobPlan:
    """The plan with these stages too, after its own."""
    keys = dict(plan.stage_keys)
    for name in names:
        keys[name] = key_of(STAGES[name], plan, keys)
    return plan.but(stage_keys=keys)


def key_of(stage: Stage, plan: JobPlan, earlier: dict[str, str]) -> str:
    """The stage's key in the workspace. `earlier` has those of the job's stages before it."""
    kind = KINDS[plan.kind]
    functions = [stage.path(bool(plan.encoding)), kind.load]
    if stage.name in kind.functions:
        functions.append(kind.functions[stage.name])
    modules = [function.partition(":")[0] for function in functions]
    format_name = plan.job.recipe.format if stage.uses_format else None
    if format_name:
        modules.append(f"edgeproof.formats.{FORMATS[format_name].package}")
    return fingerprint(
        stage.name,
        plan.checkpoint.key,
        long_rope_start(plan.checkpoint, plan.context),
        {name: earlier.get(name) for name in stage.needs},
        stage.settings(plan),
        format_name,
        versions(format_name, bool(plan.encoding)),
        code(*modules),
    )


@cache
def versions(format_name: str | None = None, of_encoder: bool = False) -> dict[str, str]:
    """The version of each library that every stage uses, and of each that a format needs."""
    needs = FORMATS[format_name].needs if format_name else ()
    references = ("sentence-transformers",) if of_encoder else ()
    return {name: version(name) for name in (*BASE_LIBRARIES, *references, *needs)}


@cache
def code(*modules: str) -> str:
    """A digest of these modules or packages, and of all of ours that they import."""
    return fingerprint([_digest(path) for path in sorted({ENTRY, *files_of(*modules)})])


def files_of(*modules: str) -> set[Path]:
    """The source of all that they import, directly or not, and the data files beside it."""
    graph = _import_graph()
    reached = set(modules)
    for module in modules:
        reached |= graph.find_descendants(module)
        reached |= graph.find_upstream_modules(module, as_package=True)
    sources = {_source(module) for module in reached}
    folders = {source.parent for source in sources}
    return sources.union(*map(_data_files, folders))


@cache
def _import_graph() -> grimp.ImportGraph:
    return grimp.build_graph("edgeproof", exclude_type_checking_imports=True, cache_dir=None)


def _source(module: str) -> Path:
    path = PACKAGE.joinpath(*module.split(".")[1:])
    package = path / "__init__.py"
    return package if package.exists() else path.with_suffix(".py")


@cache
def _data_files(folder: Path) -> set[Path]:
    """What is not Python in a folder, and in those of its folders that are not packages."""
    found = set()
    for path in folder.iterdir():
        if path.name.startswith((".", "__pycache__")) or (path / "__init__.py").exists():
            continue
        if path.is_dir():
            found |= _data_files(path)
        elif path.suffix != ".py":
            found.add(path)
    return found


@cache
def _digest(path: Path) -> str:
    return sha256(path)
