"""What can be known on Linux about installing on a Mac."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_all_that_the_tests_install_has_a_wheel_for_apple_silicon():
    command = ["uv", "pip", "compile", "-", "--group=dev"]
    command += [f"--python={sys.executable}", "--python-version=3.13"]
    command += ["--python-platform=aarch64-apple-darwin", "--only-binary=:all:"]
    command += ["--no-binary=antlr4-python3-runtime"]  # Pure Python, which has only a source.
    command += ["--no-binary=edgeproof", "--no-binary=edgeproof-llama"]  # This clone's own.
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    done = subprocess.run(
        command, input="-e .[all]", cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    names = {line.partition("==")[0] for line in done.stdout.splitlines()}
    assert names >= {"executorch", "onnxruntime", "compressed-tensors", "ray", "playwright"}
    assert f"edgeproof-llama @ {(ROOT / 'infra/llama').as_uri()}" in done.stdout


@pytest.mark.parametrize(
    ("present", "status", "said"),
    [
        (["brew"], 0, "brew install node\nbrew install --cask google-chrome\n"),
        (["brew", "node", "npm"], 0, "brew install --cask google-chrome\n"),
        (["node", "npm", "google-chrome"], 0, ""),
        (["node", "npm"], 1, "The tests need chromium"),
    ],
)
def test_the_test_programs_come_from_homebrew(tmp_path, present, status, said):
    bodies = {name: f'echo {name} "$@"' for name in present} | {"uname": "echo Darwin"}
    for name, body in bodies.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    script = (ROOT / ".ci/programs").read_text().replace("/Applications", str(tmp_path))
    command = [shutil.which("bash"), "-c", script]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == status
    assert done.stderr.startswith(said) if status else done.stdout == said
