"""Where artifacts go, and what is refused before any conversion."""

from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from edgeproof.config.pipeline import Pipeline
from edgeproof.config.recipe import Recipe
from edgeproof.config.target import Target
from edgeproof.errors import InputError, PublishError
from edgeproof.publish.places import place_of
from edgeproof.publish.release import check_targets, publish
from tests.artifacts import holds
from tests.servers import Hub, Reply, free_ports


def jobs(to, models="acme/tiny", recipes="pt2"):
    return Pipeline(models=models, recipes=recipes, targets=to).jobs()


@pytest.mark.parametrize(
    ("to", "recipe", "place"),
    [
        ("/out", "pt2", "/out/tiny/pt2"),
        ("/out/{model}", "pt2", "/out/tiny/pt2"),
        ("/out/{recipe}", "pt2", "/out/pt2/tiny"),
        ("/out/{model}-{recipe}/", "pt2", "/out/tiny-pt2"),
        ("/out", "onnx-q4", "/out/tiny/onnx"),
        ("/out/{model}/{recipe}", "onnx-q4", "/out/tiny/onnx-q4"),
        ("s3://bucket", "pt2", "s3://bucket/tiny/pt2"),
        ("S3://bucket//a/", "onnx-q8", "s3://bucket/a/tiny/onnx"),
        ("hf://acme/edge", "pt2", "hf://acme/edge/pt2"),
        ("hf://acme/{model}", "onnx-q4", "hf://acme/tiny"),
        ("hf://acme/{model}-{recipe}", "awq", "hf://acme/tiny-awq"),
    ],
)
def test_places(to, recipe, place):
    assert place_of(Target(to=to), "tiny", Recipe.model_validate(recipe).model_dump()) == place


@pytest.mark.parametrize(
    ("to", "models", "recipes", "advice"),
    [
        ("hf://acme/edge", ["a/one", "a/two"], ["pt2"], r"Put \{model\}"),
        ("out", ["a/tiny", "b/tiny"], ["pt2"], "another `name`"),
        ("out", ["a/tiny"], ["onnx-q4", {"base": "onnx-q4", "name": "mine"}], r"Put \{recipe\}"),
        (
            "hf://acme/edge",
            [{"model": "a/one", "recipes": "onnx-q4"}, {"model": "a/two", "recipes": "onnx-q8"}],
            [],
            r"Put \{model\}",
        ),
    ],
)
def test_two_jobs_cannot_share_a_place(hub, to, models, recipes, advice):
    with pytest.raises(InputError, match=f"would both publish to .*{advice}"):
        check_targets(jobs(to, models, recipes))


def test_checking_changes_nothing(folder, s3, hub, tmp_path):
    targets = [folder.target, s3.target, Target(to="hf://acme/{model}")]
    check_targets(jobs(targets, ["a/one", "a/two"], ["pt2", "onnx-q4", "onnx-q8"]))
    assert not list(tmp_path.iterdir())
    assert not s3.keys(s3.target.to.removeprefix("s3://models/"))
    assert not hub.server.repos


def test_a_folder_target_under_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file is not a writable folder"):
        check_targets(jobs(str(tmp_path / "file" / "out")))


def test_s3_access(s3, monkeypatch):
    with pytest.raises(InputError, match=r"NoSuchBucket.*Create the bucket"):
        check_targets(jobs("s3://no-such-bucket/x"))
    with pytest.raises(InputError, match="no valid bucket"):
        check_targets(jobs("s3://not a bucket/x"))
    s3.traffic.intercept = lambda request, serve: Reply(403) if request.method == "PUT" else serve()
    with pytest.raises(InputError, match=r"403.*list, get and put"):
        check_targets(jobs(s3.target))
    s3.traffic.intercept = lambda request, serve: Reply() if request.method == "PUT" else serve()
    with pytest.raises(InputError, match="ignores conditional writes"):
        check_targets(jobs(s3.target))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(InputError, match="cannot be reached"):
        check_targets(jobs(s3.target))


@pytest.mark.parametrize(
    ("token", "to", "message"),
    [
        ("hf_unknown", "hf://acme/edge", "answered 401.*hf auth login"),
        (Hub.READ_TOKEN, "hf://acme/edge", "answered 403.*hf auth login"),
        (Hub.READ_TOKEN, "hf://acme/new", "cannot create it"),
        (Hub.TOKEN, "hf://stranger/new", "cannot create it"),
        (Hub.TOKEN, "hf://acme/edge/../up", "Use hf://owner/repo"),
        (Hub.TOKEN, "hf://acme", "Use hf://owner/repo"),
        (Hub.TOKEN, "hf://acme/a b", "Use hf://owner/repo"),
    ],
)
def test_hub_access(hub, token, to, message):
    hub.put(hub.target.to, "README.md", b"mine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", token)
        with pytest.raises(InputError, match=message) as caught:
            check_targets(jobs(to))
    assert token not in str(caught.value)


@pytest.mark.parametrize("private", [True, False])
def test_a_new_repo_is_private_unless_told_and_a_release_is_one_commit(hub, make, private):
    publish(make(), hub.target if private else hub.target.but(private=False))
    assert hub.repo.private == private
    assert len(hub.repo.commits) == 2


def test_a_shared_repo_has_a_front_page_until_its_owner_edits_it(hub, make):
    for recipe in ("xnnpack-8da8w", "pt2"):
        publish(make(recipe), hub.target)
    page = hub.repo.files()["README.md"]
    assert ModelCard(page.decode()).data.base_model == "acme/tiny"
    assert b"(pt2/README.md)" in page
    assert b"(xnnpack-8da8w/README.md)" in page
    hub.put(hub.target.to, "README.md", edited := page.replace(b"# tiny", b"# Our model"))
    for recipe in ("awq", "onnx-q4"):
        publish(make(recipe), hub.target)
        assert hub.repo.files()["README.md"] == edited
    assert "manifests/onnx-q4/README.md" in hub.repo.files()


def test_onnx_takes_the_root_beside_other_recipes(hub, make):
    location = publish(first := make("pt2"), hub.target).location
    publish(onnx := make("onnx-q4"), hub.target)
    publish(make("awq"), hub.target)
    assert holds(hub.repo.files(), onnx)
    assert holds(hub.files(location), first)


def test_a_file_that_the_repo_ignores_stops_the_commit(hub, make):
    hub.put(hub.target.to, ".gitignore", b"*.pte")
    with pytest.raises(PublishError, match=r"excludes xnnpack-8da8w/model\.pte"):
        publish(make(), hub.target)
    assert hub.repo.files().keys() == {".gitignore"}


def test_a_published_folder_is_plain_and_keeps_one_earlier_release(folder, make, tmp_path):
    made = [make(weights=n, size=100_000) for n in range(4)]
    for each in made:
        place = Path(publish(each, folder.target).location)
    everything = list(Path(folder.target.to).rglob("*"))
    assert not any(path.is_symlink() for path in everything)
    assert [path for path in everything if path.name == "model.pte"] == [place / "model.pte"]
    assert sum(path.stat().st_size == 100_000 for path in everything) == 2
    assert not (place / "model.pte").samefile(made[-1] / "model.pte")
