"""Whether a manifest that says "passed" bears that out, and lists a whole model."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from edgeproof.formats import FORMATS
from edgeproof.formats.programs import unexcused
from edgeproof.kinds import kind_of
from edgeproof.records.manifest import Check, Manifest

LEAST_BY_NAME = ("top-1", "probability of", "fp16 headroom")
"""How to tell in a manifest whose checks have no `key`."""


def is_least(check: Check) -> bool:
    """Whether a check's limit is the least that passes, rather than the most."""
    return check.key.startswith("min_") if check.key else check.name.startswith(LEAST_BY_NAME)


def gaps(manifest: Manifest, folder: Path) -> Iterator[str]:
    passed = [check for check in manifest.checks if check.status == "passed"]
    for gate in kind_of(manifest).gates:
        if all(check.gate != gate for check in passed):
            yield f"no check of the {gate} gate passed"
    for check in filter(_beyond_its_limit, passed):
        value = "not a number" if check.value is None else f"{check.value:.4g}"
        yield f"{check.gate}: {check.name} is {value} against a limit of {check.limit}"
    yield from _unlisted(manifest, folder)


def unchecked(manifest: Manifest, waived: Collection[str]) -> list[Check]:
    """The checks that were not run, and that neither its maker nor its publisher has waived."""
    traits = FORMATS[manifest.recipe["format"]]
    gates = manifest.gates
    required = {*(gates.get("require") or ())}.difference(waived)
    needed = traits.needed(required, {*(gates.get("waive") or ()), *waived})
    return list(unexcused(manifest.checks, needed))


def _beyond_its_limit(check: Check) -> bool:
    if check.limit is None:
        return False
    if check.value is None:
        return True
    return not (check.value >= check.limit if is_least(check) else check.value <= check.limit)


def _unlisted(manifest: Manifest, folder: Path) -> Iterator[str]:
    """Opens no model, since the machine that publishes may lack its runtime."""

    def names(paths: Iterable[Path]) -> set[str]:
        return {path.relative_to(folder).as_posix() for path in paths}

    models = names(FORMATS[manifest.recipe["format"]].model_files(folder))
    if not models & manifest.files.keys():
        yield "it lists no model file"
    kind = kind_of(manifest)
    present = (path for pattern in kind.optional_files for path in folder.glob(pattern))
    needed = {*kind.files, *names(present)}
    missing = sorted(needed - manifest.files.keys())
    if missing:
        yield f"it does not list {', '.join(missing)}"
    # Shards and data files count towards the size that was checked, wherever they are now.
    parts = (name for name in manifest.files if name in models or Path(name).match("model*"))
    listed = sum(manifest.files[name].size for name in parts)
    checked = round((manifest.metrics.get("size_mb") or 0) * 1e6)
    if not checked:
        yield "it gives no size for the model"
    elif listed < checked:
        yield f"it lists {listed:,} bytes of a model that had {checked:,} when it was checked"
