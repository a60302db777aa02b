"""Publish or roll back outside a run, with the checks and the records that a run has."""

from edgeproof.config import document
from edgeproof.config.pipeline import Overrides
from edgeproof.config.target import Target
from edgeproof.publish import release
from edgeproof.publish.release import Published
from edgeproof.stages.programs import Waivers, waivers
from edgeproof.stages.regression import check_task_regression
from edgeproof.stages.rows import check_has_task
from edgeproof.text.locations import Location, typed_path


def publish(
    folder: Location, keys: dict[str, object], task: dict[str, object], force: bool, waive: Waivers
) -> Published:
    path = typed_path(folder)
    target = document.validate(Target, keys)
    waived = waivers(waive)
    given = document.validate(Overrides, task)
    check_has_task(given)
    check_task_regression(path, target, given.task_file, given.scoring, force=force)
    return _recorded(release.publish(path, target, force, waived))


def roll_back(target: Location, recipe: str | None, force: bool) -> Published:
    return _recorded(release.rollback(document.validate(Target, str(target)), recipe, force))


def _recorded(published: Published) -> Published:
    from edgeproof.tracking.aliases import follow

    follow(published)
    return published
