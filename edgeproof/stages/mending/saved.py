"""The recipe that a search ended with, as a file that `--recipe` takes."""

from io import StringIO

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from edgeproof.config.command import nearest_built_in, own_keys
from edgeproof.config.pipeline import Job
from edgeproof.records.manifest import Manifest

RECIPE = "recipe.yaml"


def mended_recipe(job: Job, manifest: Manifest) -> str | None:
    """Its text, if a remedy made the job pass. `job` is as the user gave it."""
    final = next((each for each in manifest.attempts if each.final and each.remedy), None)
    if not final or manifest.status != "passed":
        return None
    base = nearest_built_in(job.recipe)
    keys = {"base": base.name, "name": job.recipe.name} | own_keys(job.recipe, base) | final.changes
    if manifest.changed_limits:  # The quantiser aimed at them.
        keys["gates"] = {key: manifest.gates[key] for key in manifest.changed_limits}
    text = StringIO()
    YAML().dump(to_jsonable_python(keys), text)
    return text.getvalue()
