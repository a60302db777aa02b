import hashlib
import json

import pytest

from edgeproof.config.target import Target
from edgeproof.errors import InputError, PublishError
from edgeproof.formats.executorch.traits import CONSTANTS_CHECK
from edgeproof.publish.release import publish, rollback
from edgeproof.records.manifest import File, read_manifest
from tests.artifacts import contents, holds, manifest


def test_a_release_is_the_artifact_and_an_index(site, make):
    made = make()
    (made / "unchecked.bin").write_bytes(b"added after the checks")
    published = publish(made, site.target)
    (made / "unchecked.bin").unlink()
    files = site.files(published.location)
    assert json.loads(files.pop("release.json"))["format_version"] == 1
    assert files == contents(made)
    assert published.uploaded
    assert not publish(made, site.target).uploaded


def test_publishing_the_same_again_only_reads(remote, make):
    publish(made := make(), remote.target)
    remote.traffic.requests.clear()
    publish(made, remote.target)
    assert {request.method for request in remote.traffic.requests} == {"GET"}


def test_a_new_release_leaves_nothing_of_the_old(site, make):
    old = make()
    (old / "extra.txt").write_bytes(b"x")
    manifest, extra = read_manifest(old), File(sha256=hashlib.sha256(b"x").hexdigest(), size=1)
    manifest.but(files=manifest.files | {"extra.txt": extra}).write(old / "manifest.json")
    location = publish(old, site.target).location
    assert "extra.txt" in site.files(location)
    publish(new := make(weights=1), site.target)
    assert site.files(location).keys() == {*contents(new), "release.json"}
    assert holds(site.files(location), new)


def test_a_damaged_release_is_mended(site, make):
    location = publish(made := make(), site.target).location
    site.put(location, "model.pte", b"damaged")
    assert publish(made, site.target).uploaded
    assert holds(site.files(location), made)


def test_a_hand_edit_is_kept_when_it_is_replaced(site, make, caplog):
    location = publish(made := make(), site.target).location
    site.put(location, "config.json", b"edited by hand")
    (copy,) = publish(made, site.target).edits
    assert site.kept(copy) == b"edited by hand"
    assert copy in caplog.text
    assert holds(site.files(location), made)


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer.json"])
def test_a_hand_edit_does_not_break_rollback(site, make, name):
    location = publish(old := make(), site.target).location
    site.put(location, name, b"edited by hand")
    edits = publish(make(weights=1), site.target).edits + rollback(site.target).edits
    assert holds(site.files(location), old)
    assert [site.kept(copy) for copy in edits] == [b"edited by hand"]


def test_an_edited_card_is_published_as_edited(site, make):
    card = (made := make("onnx-q4")) / "README.md"
    card.write_text("Our own words.")
    location = publish(made, site.target).location
    assert site.files(location)["README.md"] == b"Our own words."
    publish(make("onnx-q8"), site.target)
    assert site.files(location)["manifests/onnx-q4/README.md"] == b"Our own words."
    ((bare := make("pt2")) / "README.md").unlink()
    assert "README.md" not in site.files(publish(bare, site.target).location)


def test_rollback_restores_one_recipe_and_leaves_the_others(site, make):
    old, new = make(), make(weights=1)
    other = make("pt2", weights=1)
    for made in (old, make("pt2"), other):
        elsewhere = publish(made, site.target).location
    location = publish(new, site.target).location
    with pytest.raises(InputError, match=r"several releases.*pt2 in .*xnnpack-8da8w in"):
        rollback(site.target)
    assert rollback(site.target, "XNNPACK-8da8w").location == location
    assert holds(site.files(location), old)
    assert holds(site.files(elsewhere), other)
    with pytest.raises(PublishError, match="no earlier release"):
        rollback(Target(to=location))


def test_rollbacks_go_further_and_further_back(remote, make):
    made = [make(weights=n) for n in range(3)]
    for each in made:
        location = publish(each, remote.target).location
    for each in reversed(made[:2]):
        rollback(remote.target)
        assert holds(remote.files(location), each)


def test_rollback_needs_a_release(site):
    with pytest.raises(InputError, match="holds no release"):
        rollback(site.target)
    with pytest.raises(InputError, match=r"Write out \{model\}"):
        rollback(Target(to=site.target.to + "/{model}"))


def test_the_regression_gate_keeps_the_better_release(site, make):
    target = site.target.but(max_regression=0.1)
    location = publish(good := make(kl=0.020), target).location
    for kl, shown in ((0.023, "0.023"), (None, "unknown")):
        worse = make(weights=1, metrics={"kl": kl})
        with pytest.raises(PublishError, match=f"KL is {shown}, more than 10% above .* 0.02"):
            publish(worse, target)
    assert holds(site.files(location), good)
    assert publish(make(weights=2, kl=0.021), target).uploaded


def test_the_owner_s_files_and_card_survive(shared, make):
    location = publish(old := make(), shared.target).location
    own = {"notes/todo.txt": b"mine", "README.md": b"my own card"}
    for name, content in own.items():
        shared.put(location, name, content)
    for step in (lambda: publish(make(weights=1), shared.target), lambda: rollback(shared.target)):
        step()
        assert own.items() <= shared.files(location).items()
    assert shared.files(location)["model.pte"] == (old / "model.pte").read_bytes()


def test_an_owner_s_file_of_the_same_name_is_never_replaced(shared, make):
    location = shared.target.to + "/tiny-pt2"
    target = Target(to=shared.target.to + "/{model}-{recipe}")
    made = make("pt2")
    shared.put(location, "config.json", b"mine")
    with pytest.raises(PublishError, match=r"different config\.json, which edgeproof did not"):
        publish(made, target)
    assert shared.files(location) == {"config.json": b"mine"}
    shared.put(location, "config.json", (made / "config.json").read_bytes())
    publish(made, target)
    assert json.loads(shared.files(location)["release.json"])["borrowed"] == ["config.json"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"status": "failed", "reason": "KL too high"}, "failed its checks.*KL too high"),
        ({"checks": [{"gate": "parity", "name": "KL", "status": "failed"}]}, "failed its checks"),
        ({"name": "../up"}, "cannot be used as a name"),
        ({"recipe": {"name": "../up", "format": "pt2", "bits": 32}}, "cannot be used as a name"),
        ({"recipe": {"name": "x"}}, "no known format"),
        ({"files": {}}, "list of files"),
        ({"files": {"../secret": {"sha256": "0", "size": 1}}}, "not a plain path"),
        ({"files": {"/secret": {"sha256": "0", "size": 1}}}, "not a plain path"),
    ],
)
def test_a_manifest_must_pass_and_stay_inside_its_folder(folder, make, tmp_path, changes, message):
    path = make() / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(PublishError, match=message):
        publish(path.parent, folder.target)
    assert list(tmp_path.iterdir()) == [path.parent]


@pytest.mark.parametrize(
    ("index", "message"), [(b'{"format_version": 2}', "Upgrade edgeproof"), (b"[", "is damaged")]
)
def test_an_index_that_cannot_be_read_is_left_alone(shared, make, index, message):
    location = publish(make(), shared.target).location
    shared.put(location, "release.json", index)
    before = shared.files(location)
    with pytest.raises(PublishError, match=message):
        publish(make(weights=1), shared.target)
    assert shared.files(location) == before


def test_a_pte_that_crashes_on_phones_goes_live_only_by_force(folder, make):
    checks = tuple(each for each in manifest().checks if each.name != CONSTANTS_CHECK)
    old = make(checks=checks)
    with pytest.raises(PublishError, match=r"crashes or gives NaN on phones.*--force"):
        publish(old, folder.target)
    assert publish(old, folder.target, force=True).uploaded
    assert not publish(old, folder.target).uploaded
    assert publish(make("pt2", checks=checks), folder.target).uploaded
