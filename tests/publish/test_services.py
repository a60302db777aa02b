"""Stand-ins for the ways in which hosted stores and the Hub answer."""

import threading
import time

import pytest

from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError, PublishError
from edgeproof.publish.release import check_targets, publish, rollback
from tests.artifacts import holds
from tests.servers import Reply

CONDITIONS = {"if-match", "if-none-match"}


def check(target):
    check_targets(Pipeline(models="acme/tiny", targets=target).jobs())


def refusal(status, code):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode())


def ignoring(s3, when):
    """A store that writes whatever the condition says, `when` a request and its key's presence."""

    def intercept(request, serve):
        key = request.path.removeprefix("/models/")
        if CONDITIONS & request.headers.keys() and when(request, key in s3.keys(key)):
            s3.client.put_object(Bucket="models", Key=key, Body=request.body)
            return Reply()
        return serve()

    return intercept


def like_ceph(request, serve):
    quoted = request.method == "PUT" and '"' in request.headers.get("if-match", "")
    return refusal(412, "PreconditionFailed") if quoted else serve()


def test_a_store_that_matches_only_unquoted_etags(s3, make):
    s3.traffic.intercept = like_ceph
    check(s3.target)
    for made in (old := make(), new := make(weights=1)):
        location = publish(made, s3.target).location
    assert holds(s3.files(location), new)
    rollback(s3.target)
    assert holds(s3.files(location), old)


def test_an_unquoted_etag_still_loses_a_race(s3, make):
    def overtake(request, serve):
        if '"' not in request.headers.get("if-match", '"'):
            s3.traffic.intercept = like_ceph
            publish(make("onnx-q8"), s3.target)
        return like_ceph(request, serve)

    publish(make("onnx-fp32"), s3.target)
    s3.traffic.intercept = overtake
    assert publish(make("onnx-q4"), s3.target).recipes == ("onnx-fp32", "onnx-q8", "onnx-q4")


def test_a_store_that_ignores_conditions_only_on_a_missing_key(s3, make):
    s3.traffic.intercept = ignoring(s3, lambda _, present: not present)
    check(s3.target)
    assert not s3.keys(s3.target.to.removeprefix("s3://models/"))
    for made in (make(), make(weights=1)):
        assert holds(s3.files(publish(made, s3.target).location), made)


@pytest.mark.parametrize("kind", ["if-match", "if-none-match", "not implemented"])
def test_a_store_without_conditions_is_refused_at_once_and_before_any_upload(s3, make, kind):
    def like_backblaze(request, serve):
        return refusal(501, "NotImplemented") if CONDITIONS & request.headers.keys() else serve()

    careless = ignoring(s3, lambda request, present: not present or kind in request.headers)
    s3.traffic.intercept = careless if kind in CONDITIONS else like_backblaze
    with pytest.raises(InputError, match="conditional writes"):
        check(s3.target)
    s3.traffic.requests.clear()
    with pytest.raises(PublishError, match=r"conditional writes.*publish to a folder"):
        publish(make(), s3.target)
    assert len({each.path for each in s3.traffic.requests if each.method == "PUT"}) == 1
    assert not s3.keys(s3.target.to.removeprefix("s3://models/"))


@pytest.fixture
def slept(monkeypatch):
    """Threads that earlier tests left running still sleep."""
    seconds, sleep, ours = [], time.sleep, threading.get_ident()
    monkeypatch.setattr(
        time,
        "sleep",
        lambda wait: (seconds.append if threading.get_ident() == ours else sleep)(wait),
    )
    return seconds


@pytest.mark.parametrize("path", ["/api/models/acme/edge", "/validate-yaml", "/commit/main"])
@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=280'}, {"Retry-After": "280"}])
def test_the_hub_s_rate_limit_is_waited_out(hub, make, slept, caplog, path, headers):
    hub.traffic.intercept = lambda request, serve: (
        Reply(429, b"Slow down", headers)
        if request.path.endswith(path) and sum(slept) <= 280
        else serve()
    )
    location = publish(made := make(), hub.target).location
    assert holds(hub.files(location), made)
    assert max(slept) == 281
    assert "Waiting 281 s" in caplog.text


def test_a_rate_limit_that_lasts_says_when_to_come_back(hub, make, slept):
    hub.traffic.intercept = lambda *_: Reply(429, headers={"RateLimit": '"api";r=0;t=299'})
    with pytest.raises(PublishError, match=r"answered 429.*Run again in 300 s"):
        publish(make(), hub.target)
    assert slept == [300] * 3


@pytest.mark.parametrize("recipe", ["onnx-q4", "pt2"])
def test_a_card_that_the_hub_refuses_stops_the_upload(hub, make, recipe):
    with pytest.raises(PublishError, match=r'"license" must be one of.*Nothing was uploaded'):
        publish(make(recipe, license="our-own"), hub.target)
    assert (hub.server.repos, hub.server.large) == ({}, {})
