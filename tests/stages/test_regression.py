"""A release that does the task clearly worse does not replace the live one."""

import pytest

import edgeproof
from edgeproof.errors import InputError, PublishError
from edgeproof.records.task import Task
from tests.artifacts import artifact, contents, manifest

TASK = Task(file="test.jsonl", digest="rows", scoring="exact", rows=200)


@pytest.fixture
def publish(tmp_path, tmp_path_factory):
    """Publishes a new version with this score, over one that scores 97%."""

    def publish(score, task=TASK, version=1, **options):
        metrics = manifest().metrics | {"task_score": score}
        folder = artifact(
            tmp_path_factory.mktemp("made"), weights=version, task=task, metrics=metrics
        )
        return edgeproof.publish_folder(folder, tmp_path / "out", **options)

    publish(0.97, version=0)
    return publish


def live_score(tmp_path):
    return edgeproof.releases(tmp_path / "out")[0].metrics["task_score"]


def test_a_clear_loss_is_refused_until_it_is_forced(publish, tmp_path):
    before = contents(tmp_path / "out")
    with pytest.raises(
        PublishError, match=r"97.0% on the task, and the new one 25.0%. Add --force"
    ):
        publish(0.25)
    assert contents(tmp_path / "out") == before
    publish(0.25, force=True)
    assert live_score(tmp_path) == 0.25


@pytest.mark.parametrize("score", [0.96, 0.97, 1.0])
def test_a_gain_or_a_loss_within_chance_is_published(publish, tmp_path, score):
    publish(score)
    assert live_score(tmp_path) == score


def test_a_set_limit_takes_the_defaults_place_and_force_does_not_lift_it(publish, tmp_path):
    with pytest.raises(PublishError, match="Raise or remove max_task_regression"):
        publish(0.96, max_task_regression=0.005, force=True)
    publish(0.5, max_task_regression=0.5)
    assert live_score(tmp_path) == 0.5


def test_scores_from_other_rows_are_not_compared(publish):
    with pytest.raises(InputError, match=r"no scores from the same rows\. Give the task"):
        publish(1.0, TASK.but(digest="other rows"))
