"""What publish, rollback and releases say."""

import json

from typer.testing import CliRunner

from edgeproof.cli.commands import app
from edgeproof.tracking import aliases
from tests.artifacts import artifact


def said(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout.splitlines()


def test_each_names_the_release_and_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(aliases, "follow", (followed := []).append)
    old, new = (artifact(tmp_path / str(weights), weights=weights) for weights in (1 << 156, 2))
    out, place = tmp_path / "out", tmp_path / "out/tiny/xnnpack-8da8w"
    first, second = (said("publish", folder, "--to", out)[0].split()[2] for folder in (old, new))
    assert said("rollback", out) == [
        f"Restored release {first} at {place}",
        "  xnnpack-8da8w, from acme/tiny@100000000000",
        f"Release {second} is held back: only --force publishes it again.",
    ]
    assert [each.release for each in followed] == [first, second, first]
    rows = json.loads("".join(said("releases", out, "--json")))
    assert [(row["release"], row["state"]) for row in rows] == [
        (first, "live"),
        (second, "held back"),
    ]
    assert (
        said("publish", new, "--to", out, "--force")[0] == f"Published release {second} at {place}"
    )
