"""A place takes new versions of its model, and no other model."""

import pytest

from edgeproof.config.pipeline import Pipeline
from edgeproof.config.target import Target
from edgeproof.errors import InputError, PublishError
from edgeproof.publish.release import check_targets, publish
from edgeproof.text.names import folder_name
from tests.artifacts import holds, manifest


@pytest.fixture
def convert(make, tmp_path, monkeypatch):
    """An artifact as a job for this model would label it."""
    monkeypatch.chdir(tmp_path)

    def converted(model, weights, recipe="pt2", **changes):
        keys = model if isinstance(model, dict) else {"model": model}
        name = keys["model"].partition("@")[0]
        if name.startswith("."):
            (tmp_path / name).mkdir(parents=True, exist_ok=True)
            name = folder_name(tmp_path / name)
        (job,) = Pipeline(models=keys).jobs()
        source = manifest(weights=weights).source.but(name=name)
        labels = {"name": job.name, "origin": job.origin, "source": source}
        return make(recipe, weights=weights, **labels | changes)

    return converted


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("./客服-v2", "./销售-v2"),
        ("./客服", "./销售"),
        ("./a/checkpoint-500", "./b/checkpoint-500"),
        ("alice/m", "bob/m"),
        ("alice/m", "./m"),
        ({"model": "alice/x", "name": "m"}, "bob/m"),
    ],
)
def test_another_model_is_refused_in_one_run_or_two(folder, convert, first, second):
    location = publish(old := convert(first, 0), folder.target).location
    new = convert(second, 1)
    with pytest.raises(InputError, match="would both publish"):
        check_targets(Pipeline(models=[first, second], targets=folder.target).jobs())
    with pytest.raises(PublishError, match=r"not known to be a version of it.*another `name`"):
        publish(new, folder.target)
    assert holds(folder.files(location), old)
    assert publish(new, folder.target, force=True).location == location
    assert holds(folder.files(location), new)


@pytest.mark.parametrize(
    ("first", "second", "weights"),
    [
        ("./客服-v2", "./客服-v2/", 1),
        ("alice/m@v1", "Alice/m@v2", 1),
        ("alice/m", "./cache/models--alice--m/snapshots/abc", 1),
        ("./a/checkpoint-500", {"model": "./b/checkpoint-900", "name": "checkpoint-500"}, 1),
        ({"model": "./a", "name": "bot"}, {"model": "bob/b", "name": "bot"}, 1),
        ("./a/bot", "./moved/bot", 0),
    ],
)
def test_a_new_version_replaces_its_release(folder, convert, first, second, weights):
    location = publish(convert(first, 0), folder.target).location
    publish(new := convert(second, weights), folder.target)
    assert holds(folder.files(location), new)


def test_a_release_with_no_origin_goes_by_its_source_s_name(folder, convert):
    location = publish(convert("./客服-v2", 0, origin=None), folder.target).location
    with pytest.raises(PublishError, match="holds 客服-v2, and 销售-v2 is not known"):
        publish(convert("./销售-v2", 1), folder.target)
    publish(new := convert("./客服-v2", 1), folder.target)
    assert holds(folder.files(location), new)


def test_another_model_s_dtype_does_not_empty_a_repo(hub, convert):
    publish(convert("alice/one", 0, "onnx-q4"), hub.target)
    with pytest.raises(PublishError, match=r"Put \{model\} in the target"):
        publish(convert("alice/two", 1, "onnx-q8"), hub.target)


def test_it_is_refused_before_any_conversion(tiny, convert, tmp_path):
    target = Target(to=str(tmp_path / "out"))
    publish(convert(f"./{tiny().name}", 0), target)
    jobs = Pipeline(models=tiny(), recipes="pt2", targets=target).jobs()
    with pytest.raises(InputError, match="from elsewhere is not known to be a version"):
        check_targets(jobs)
    assert str(tiny().parent) not in jobs[0].origin
