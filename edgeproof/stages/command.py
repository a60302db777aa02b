"""The command that runs a planned job."""

from typing import Any

from edgeproof.config.command import command_of
from edgeproof.stages.footprint import calibration_tokens
from edgeproof.stages.records import JobPlan


def command_for(plan: JobPlan, **recipe_changes: Any) -> str:
    """As `command_of`, without what planning filled in and would fill in again."""
    job = plan.job
    unset = job.recipe.but(calibration_tokens=None)
    if job.recipe.calibration_tokens == calibration_tokens(plan.checkpoint, unset):
        job = job.but(recipe=unset)
    return command_of(job, **recipe_changes)
