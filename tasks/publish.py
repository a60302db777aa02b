"""Send a passed artifact to a target."""

from edgeproof.config.pipeline import Target
from edgeproof.publish import release
from edgeproof.records.outcome import Outcome
from edgeproof.stages.machine import Machine
from edgeproof.tasks import step


@step("publish · {outcome.job.name} · {outcome.job.recipe.name} · {place}")
def publish(outcome: Outcome, machine: Machine, target: Target, place: str) -> Outcome:
    assert outcome.folder
    machine.begin(outcome.job, "publish")
    location = release.publish(outcome.folder, target).location
    return outcome.but(published=(*outcome.published, location))
