"""What a publish and a rollback report, what is listed, and what is held back."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from edgeproof.config.target import Target
from edgeproof.publish.release import publish, releases, rollback
from edgeproof.publish.revise import HeldBack
from tests.artifacts import contents, holds

FIRST_RELEASE = Path(__file__).parents[1] / "compatibility" / "version-1"


def test_releases_are_reported_and_listed(site, make):
    assert releases(site.target) == []
    started = datetime.now(UTC).replace(microsecond=0)
    first, second = (publish(make(weights=n, kl=0.01 + n / 100), site.target) for n in range(2))
    assert (first.replaced, second.replaced) == (None, first.release)
    live, earlier = releases(site.target)
    assert (live, earlier.but(state="live")) == (*second.artifacts, *first.artifacts)
    assert (live.release, live.source, live.metrics["kl"]) == (second.release, "acme/tiny", 0.02)
    assert (earlier.state, earlier.revision, earlier.metrics["kl"]) == ("earlier", "0" * 40, 0.01)
    assert started <= earlier.published <= live.published
    back = rollback(site.target)
    assert (back.release, back.replaced) == (first.release, second.release)
    assert releases(site.target) == [*back.artifacts, live.but(state="held back")]
    assert back.artifacts == first.artifacts
    assert releases(site.target, "pt2") == []


def test_a_rerun_does_not_undo_a_rollback(site, make):
    for made in (old := make(), bad := make(weights=1)):
        published = publish(made, site.target)
    rollback(site.target)
    for rerun in (bad, make(weights=1, build=1)):
        with pytest.raises(HeldBack, match=f"{published.release}.* was rolled back.*--force"):
            publish(rerun, site.target)
    assert not publish(old, site.target).uploaded
    assert publish(make(weights=2), site.target).uploaded
    with pytest.raises(HeldBack):
        publish(bad, site.target)
    publish(bad, site.target, force=True)
    assert holds(site.files(published.location), bad)
    assert publish(make(weights=1, build=1), site.target).uploaded


def test_no_dtype_brings_back_weights_that_were_rolled_back(folder, make):
    for weights in range(2):
        publish(make("onnx-q4", weights=weights), folder.target)
    rollback(folder.target)
    with pytest.raises(HeldBack):
        publish(make("onnx-q8", weights=1), folder.target)


def test_one_dtype_s_rollback_holds_back_that_dtype_alone(folder, make):
    for made in (old := make("onnx-q4"), bad := make("onnx-q4", build=1)):
        publish(made, folder.target)
    rollback(folder.target)
    assert not publish(old, folder.target).uploaded
    assert publish(make("onnx-q8"), folder.target).recipes == ("onnx-q4", "onnx-q8")
    with pytest.raises(HeldBack):
        publish(bad, folder.target)


def test_the_first_release_s_bucket_is_listed_added_to_and_rolled_back(s3, make):
    prefix = s3.target.to.removeprefix("s3://models/")
    for name, content in contents(FIRST_RELEASE / "bucket").items():
        s3.client.put_object(Bucket="models", Key=f"{prefix}/{name}", Body=content)
    rows = releases(s3.target)
    assert [(row.state, row.published, row.revision[-1]) for row in rows] == [
        ("live", None, "1"),
        ("earlier", None, "0"),
    ]
    location = publish(new := make(weights=2), s3.target).location
    assert holds(s3.files(location), new)
    for row in rows:
        assert rollback(Target(to=location), force=True).release == row.release
        stored = FIRST_RELEASE / "bucket/tiny/xnnpack-8da8w/releases" / row.release
        assert s3.files(location) == contents(stored)
