"""The command that runs a planned job."""

from typing import Any

from edgeproof.config.command import command_of
from edgeproof.stages.records import JobPlan


def command_for(plan: JobPlan, **recipe_changes: Any) -> str:
    """As `command_of`, without what planning filled in and would fill in again."""
    return command_of(plan.as_given, **recipe_changes)
