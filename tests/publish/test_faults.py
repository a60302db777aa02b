"""Whatever goes wrong, readers keep a whole release, and a rerun finishes the job."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from edgeproof.errors import PublishError
from edgeproof.publish import folder as folder_module
from edgeproof.publish.release import publish, rollback
from tests.artifacts import contents, holds
from tests.servers import Reply

PUBLISHER = Path(__file__).with_name("publisher.py")


def writes(request, part):
    return request.method in ("PUT", "POST") and part in request.path


@pytest.mark.parametrize("step", ["upload", "switch"])
def test_a_kill_during_upload(remote, make, step, workspace):
    location = publish(old := make(), remote.target).location
    new = make(weights=1, size=9_000_000)  # Large enough for S3's upload in parts.

    def kill(request, serve):
        if not writes(request, getattr(remote, step)) or request.target.endswith("?uploads"):
            return serve()
        child.kill()
        return Reply(500)

    remote.traffic.intercept = kill
    child = subprocess.Popen([sys.executable, PUBLISHER, new, remote.target.to])
    assert child.wait() == -signal.SIGKILL
    remote.traffic.intercept = None
    assert holds(remote.files(location), old)
    remote.traffic.requests.clear()
    publish(new, remote.target)
    assert holds(remote.files(location), new)
    sent_again = any(writes(request, remote.upload) for request in remote.traffic.requests)
    assert sent_again == (step == "upload")
    assert not list(workspace.folder("uploads").iterdir())


def test_a_kill_while_a_folder_is_copied(folder, make):
    location = publish(old := make(), folder.target).location
    new = make(weights=1)
    child = subprocess.run([sys.executable, PUBLISHER, new, folder.target.to, "model.pte"])
    assert child.returncode == -signal.SIGKILL
    assert holds(folder.files(location), old)
    publish(new, folder.target)
    assert holds(folder.files(location), new)


def test_a_publisher_that_loses_a_race_builds_on_the_winner(remote, make):
    rival = make("onnx-q8")

    def overtake(request, serve):
        if writes(request, remote.switch):
            remote.traffic.intercept = None
            publish(rival, remote.target)
        return serve()

    remote.traffic.intercept = overtake
    published = publish(make("onnx-q4"), remote.target)
    assert published.recipes == ("onnx-q8", "onnx-q4")
    files = remote.files(published.location)
    assert {"onnx/model_q4.onnx", "onnx/model_quantized.onnx"} <= files.keys()


def test_publishers_at_once_lose_nothing(site, make):
    made = [make(recipe) for recipe in ("onnx-fp32", "onnx-q8", "onnx-q4", "onnx-q4f16")]
    with ThreadPoolExecutor(4) as pool:
        (location,) = {each.location for each in pool.map(publish, made, [site.target] * 4)}
    assert sum(name.endswith(".onnx") for name in site.files(location)) == 4


def test_two_processes_leave_one_whole_release_and_the_other_behind_it(site, make):
    made = [make(weights=n) for n in range(2)]
    children = [subprocess.Popen([sys.executable, PUBLISHER, m, site.target.to]) for m in made]
    assert [child.wait() for child in children] == [0, 0]
    location = site.target.to + ("" if "hf:" in site.target.to else "/tiny") + "/xnnpack-8da8w"
    winner = [holds(site.files(location), each) for each in made].index(True)
    rollback(site.target)
    assert holds(site.files(location), made[1 - winner])


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_fault_is_retried_and_a_lasting_one_is_reported(remote, make, status):
    location = publish(old := make(), remote.target).location
    new, faults = make(weights=1), [None] * 1000

    def fail(request, serve):
        if writes(request, remote.switch) and faults:
            return faults.pop() or Reply(status)
        return serve()

    remote.traffic.intercept = fail
    with pytest.raises(PublishError, match=f"answered {status} .*Run again later"):
        publish(new, remote.target)
    assert holds(remote.files(location), old)
    del faults[2:]
    publish(new, remote.target)
    assert holds(remote.files(location), new)


def test_a_failed_upload_is_retried(remote, make):
    faults = [Reply(503)]
    remote.traffic.intercept = lambda request, serve: (
        faults.pop() if faults and writes(request, remote.upload) else serve()
    )
    location = publish(made := make(), remote.target).location
    assert not faults
    assert holds(remote.files(location), made)


def test_a_step_that_landed_behind_an_error_is_not_taken_twice(remote, make):
    made = [make(weights=n) for n in range(3)]

    def hide(request, serve):
        reply = serve()
        return Reply(502) if writes(request, remote.switch) else reply

    remote.traffic.intercept = hide
    for each in made:
        published = publish(each, remote.target)
    assert published.uploaded
    rollback(remote.target)
    assert holds(remote.files(published.location), made[1])


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"x" * 4096), Path.unlink])
def test_a_file_changed_after_its_checks(site, make, damage):
    location = publish(old := make(), site.target).location
    new = make(weights=1)
    damage(new / "model.pte")
    with pytest.raises(PublishError, match=r"model\.pte is missing, or has changed since"):
        publish(new, site.target)
    assert holds(site.files(location), old)


def test_a_file_changed_just_before_it_is_copied(site, make, monkeypatch):
    location = publish(old := make(), site.target).location
    new, copy = make(weights=1), shutil.copyfile

    def change_and_copy(source, destination):
        (new / "model.pte").write_bytes(b"unchecked" * 100)
        return copy(source, destination)

    monkeypatch.setattr(shutil, "copyfile", change_and_copy)
    with pytest.raises(PublishError, match="has changed since it was checked"):
        publish(new, site.target)
    assert holds(site.files(location), old)
    sent = site.traffic.requests if hasattr(site, "traffic") else []
    assert not any(b"unchecked" in request.body for request in sent)


def test_a_file_changed_during_its_upload_goes_out_as_it_was_checked(remote, make):
    made = make(size=9_000_000)
    checked = contents(made)

    def change(request, serve):
        if request.target.endswith(("model.pte?uploads", "/objects/batch")):
            with (made / "model.pte").open("r+b") as file:
                file.write(b"unchecked")
        return serve()

    remote.traffic.intercept = change
    location = publish(made, remote.target).location
    assert contents(made) != checked
    assert checked.items() <= remote.files(location).items()


def test_s3_is_read_back_before_the_pointer_moves(s3, make):
    location = publish(old := make(), s3.target).location

    def corrupt(request, serve):
        reply = serve()
        if writes(request, s3.upload):
            key = request.path.removeprefix("/models/")
            s3.client.put_object(Bucket="models", Key=key, Body=bytes(4096))
        return reply

    s3.traffic.intercept = corrupt
    with pytest.raises(PublishError, match="does not read back"):
        publish(make(weights=1), s3.target)
    assert holds(s3.files(location), old)


def test_a_hub_commit_is_read_back(hub, make):
    def lose_a_file(request, serve):
        reply = serve()
        if writes(request, hub.switch):
            del hub.repo.files()["xnnpack-8da8w/tokenizer.json"]
        return reply

    hub.traffic.intercept = lose_a_file
    with pytest.raises(PublishError, match=r"does not hold the xnnpack-8da8w/tokenizer\.json"):
        publish(made := make(), hub.target)
    hub.traffic.intercept = None
    assert holds(hub.files(publish(made, hub.target).location), made)


def test_a_rollback_to_a_deleted_release_keeps_the_current_one(s3, make):
    old = publish(make(), s3.target)
    publish(new := make(weights=1), s3.target)
    s3.client.delete_object(Bucket="models", Key=old.files.split("/", 3)[3] + "/model.pte")
    with pytest.raises(PublishError, match=r"model\.pte does not read back"):
        rollback(s3.target)
    assert holds(s3.files(old.location), new)


def test_a_full_disk(site, make, monkeypatch):
    location = publish(old := make(), site.target).location
    new = make(weights=1)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(PublishError, match="No space left"):
        publish(new, site.target)
    assert holds(site.files(location), old)


def test_a_folder_is_never_absent_while_it_is_replaced(folder, make):
    made = [make(weights=n) for n in range(2)]
    model = Path(publish(made[0], folder.target).location) / "model.pte"
    seen, done = set(), threading.Event()

    def read():
        while not done.wait(0.0002):
            seen.add(model.read_bytes())

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for step in range(1, 20):
                publish(made[step % 2], folder.target)
        finally:
            done.set()
        reader.result()
    assert seen == {(each / "model.pte").read_bytes() for each in made}


def test_a_file_system_that_cannot_exchange_folders(folder, make, monkeypatch):
    monkeypatch.setattr(folder_module, "exchange", lambda *_: False)
    place = Path(publish(make(), folder.target).location)
    folder.put(place, "mine.txt", b"mine")
    place.rename(place.parent / ".edgeproof" / place.name / "aside")  # Death between the renames.
    publish(new := make(weights=1), folder.target)
    assert holds(folder.files(place), new)
    assert folder.files(place)["mine.txt"] == b"mine"
