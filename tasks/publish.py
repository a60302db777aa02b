"""Send a passed artifact to a target."""

from pathlib import Path

from edgeproof.config.pipeline import Job, Target
from edgeproof.publish import release
from edgeproof.tasks import step


@step(task_run_name="publish · {job.name} · {job.recipe.name}")
def publish(job: Job, folder: Path, target: Target) -> str:
    return release.publish(folder, target).location
