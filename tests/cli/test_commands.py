"""The installed command, as users run it."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest

from edgeproof import cli
from edgeproof.records.base import sha256
from edgeproof.records.manifest import read_manifest

ROOT = Path(__file__).parents[2]
KEYS = [
    "model",
    "recipe",
    "status",
    "path",
    "cached",
    "reason",
    "metrics",
    "report",
    "published",
    "scoring",
    "warnings",
    "notes",
    "attempts",
    "recipe_file",
    "advice",
    "passes_task_budget",
    "chosen",
    "sweep_report",
]

STARTING = "    0 s  starting\n"


def edgeproof(*args, program=(sys.executable, "-m", "edgeproof"), **options):
    done = subprocess.run([*program, *map(str, args)], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_help_imports_nothing_heavy():
    done = edgeproof("--help", program=(sys.executable, "-X", "importtime", "-m", "edgeproof"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "convert" in done.stdout
    assert "typer" in imported
    assert not imported & {
        "torch",
        "transformers",
        "prefect",
        "mlflow",
        "huggingface_hub",
        "pydantic",
    }


def test_recipes_are_listed():
    assert {"pt2", "xnnpack-8da8w", "onnx-q4", "awq"} <= set(edgeproof("recipes").stdout.split())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["convert", "./absent"], "is not a folder"),
        (["convert", ".", "--recipe", "xnpack-8da8w"], "Did you mean xnnpack-8da8w?"),
        (["convert", ".", "--context", "5"], "context"),
        (["convert", ".", "--max-kl", "0.1"], "for 4-bit recipes"),
        (["convert", ".", "--recipe=pt2", "--calibration=own.txt"], "so it reads no text"),
        (["run", "absent.yaml"], "Cannot read absent.yaml"),
        (["verify", "absent.pte", "--reference", "."], "does not exist"),
        (["chat", "."], "is not a .pte"),
        (["publish", ".", "--to", "out"], "manifest.json"),
        (["convert", "./\x1b[2Jcleared"], "\\x1b[2J"),
    ],
)
@pytest.mark.in_process
def test_bad_input_is_one_message_and_exit_2(tmp_path, monkeypatch, capfd, args, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["edgeproof", *args])
    logger = logging.getLogger("edgeproof")
    for setting in ("handlers", "propagate"):  # So that what the command sets is undone.
        monkeypatch.setattr(logger, setting, getattr(logger, setting))
    with pytest.raises(SystemExit) as ended:
        cli.main()
    output, errors = capfd.readouterr()
    assert (ended.value.code, output, errors.removeprefix(STARTING).count("\n")) == (2, "", 1)
    assert message in errors


def test_a_new_process_adds_nothing_to_that_message(tmp_path):
    done = edgeproof("convert", "./absent", cwd=tmp_path)
    first, error = done.stderr.splitlines()
    assert (done.returncode, done.stdout, first.split()[-1]) == (2, "", "starting")
    assert "is not a folder" in error


def test_a_warning_is_one_line_on_stderr(tiny, tmp_path):
    rows = [json.dumps({"text": f"Row {number} of my own text. " * 9}) for number in range(9)]
    (tmp_path / "calibration.jsonl").write_text("\n".join(rows[:6]))
    (tmp_path / "evaluation.jsonl").write_text("\n".join(rows[4:]))
    recipe = {"base": "xnnpack-8da4w", "calibration": "calibration.jsonl"}
    keys = {"models": [str(tiny()), str(tiny("llama"))], "recipes": recipe}
    (tmp_path / "p.yaml").write_text(json.dumps(keys | {"evaluation": "evaluation.jsonl"}))
    done = edgeproof("plan", tmp_path / "p.yaml", "--json")
    (line,) = done.stderr.splitlines()
    assert line.startswith("warning: 2 ")
    assert len(json.loads(done.stdout)) == 2


def test_a_pipeline_is_planned_run_and_published(tiny, tmp_path):
    (pipeline := tmp_path / "pipeline.yaml").write_text(
        f"context: 128\ntargets: out\nmodels:\n- {tiny('qwen2', 7)}\n"
        f"- {{model: {tiny('llama', 7)}, gates: {{max_kl: 1.0e-9}}}}\n"
    )
    before = json.loads(edgeproof("plan", pipeline, "--json").stdout)
    assert [(row["cached"], row["memory_gb"] > 0) for row in before] == [(False, True)] * 2

    done = edgeproof("run", pipeline, "--json")
    passed, failed = json.loads(done.stdout)
    assert (done.returncode, list(passed), passed["status"], failed["status"]) == (
        1,
        KEYS,
        "passed",
        "failed",
    )
    assert failed["metrics"]["first_bad_position"] is not None
    (published,) = tmp_path.glob("out/*/*/model.pte")
    assert sha256(published) == read_manifest(Path(passed["path"])).files["model.pte"].sha256
    (release,) = passed["published"]
    assert (release["state"], release["files"]) == ("published", str(published.parent))
    assert "Passed" in Path(passed["report"]).read_text()
    assert release["release"] in edgeproof("releases", tmp_path / "out").stdout
    assert edgeproof("plan", pipeline).stdout.count("nothing: cached") == 2


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The tracked files as they are now, in a repository of their own."""
    folder = tmp_path_factory.mktemp("clone")
    tracked = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in tracked.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def install(requirement, folder):
    """Only edgeproof is installed anew. It comes before the editable copy on the path."""
    command = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target"]
    subprocess.run([*command, folder, requirement], check=True)


def installed_files(site):
    paths = (path for path in site.glob("edgeproof/**/*.*") if path.suffix != ".pyc")
    return {path.relative_to(site).as_posix(): sha256(path) for path in paths}


@pytest.fixture(scope="module")
def site(clone, tmp_path_factory):
    """A folder into which the wheel of `make dist` is installed."""
    command = ["make", "--silent", "dist-edgeproof", f"UV={shutil.which('uv')}"]
    subprocess.run(command, cwd=clone, env=os.environ | {"MAKEFLAGS": ""}, check=True)
    (wheel,) = (clone / "dist").glob("edgeproof*")
    folder = tmp_path_factory.mktemp("site")
    install(wheel, folder)
    return folder


def llama_requirement(site):
    (installed,) = distributions(name="edgeproof", path=[str(site)])
    (found,) = (each for each in installed.requires if each.startswith("edgeproof-llama"))
    return found.partition(";")[0].strip()


def test_the_wheel_pins_a_llama_that_no_index_can_have(site):
    version = tomllib.loads((ROOT / "infra/llama/pyproject.toml").read_text())["project"]["version"]
    assert llama_requirement(site) == f"edgeproof-llama=={version}"
    assert version.endswith("+edgeproof")


def test_the_wheel_and_a_git_url_install_every_source_file(clone, site, tmp_path):
    install(f"git+{clone.as_uri()}", tmp_path)
    from_wheel = installed_files(site)
    assert from_wheel == installed_files(tmp_path)
    assert llama_requirement(tmp_path).endswith("/infra/llama")
    assert {path.name.partition("-")[0] for path in site.iterdir()} <= {"edgeproof", "bin", ".lock"}
    sources = {
        p.relative_to(clone).as_posix() for p in clone.glob("edgeproof/**/*.*") if p.is_file()
    }
    assert sources <= set(from_wheel)


def test_the_wheel_converts_a_real_model_that_answers(site, tmp_path):
    options = {
        "program": [site / "bin/edgeproof"],
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(site)},
    }
    done = edgeproof(
        "convert", "HuggingFaceTB/SmolLM2-135M-Instruct", "--context", 256, "--to", "out", **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "long-context" in done.stderr
    folder = tmp_path / "out/SmolLM2-135M-Instruct/xnnpack-8da8w"
    statuses = {check.name: check.status for check in read_manifest(folder).checks}
    assert statuses["probability of stopping, over the original's"] == "passed"
    assert (
        "Paris"
        in edgeproof("chat", folder, "--prompt", "What is the capital of France?", **options).stdout
    )
