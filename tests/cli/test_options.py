"""What the commands' options become, up to the point where a flow would start."""

import sys

import pytest

from edgeproof import api, cli
from edgeproof.checks.probes import passage
from edgeproof.config.rows import Columns
from tests.flows.adapters import adapter_without_its_base


class Started(Exception):
    pass


@pytest.fixture
def command(monkeypatch):
    def stop(matrix):
        raise Started(matrix)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["edgeproof", *map(str, arguments)])
        with pytest.raises(Started) as caught:
            cli.app()
        return caught.value.args[0]

    monkeypatch.setattr(api, "run_here", stop)
    return run


def test_calibration_reaches_every_recipe_that_calibrates(command, tiny, tmp_path):
    (text := tmp_path / "own.txt").write_text(passage("prose"))
    (tuned := tmp_path / "gptq8.yaml").write_text("base: xnnpack-8da8w\nmethods: gptq\n")
    recipes = [f"--recipe={each}" for each in ("xnnpack-fp32", tuned, "xnnpack-8da4w")]
    matrix = command("convert", tiny(), *recipes, "--calibration", text, "--max-kl", 0.1)
    given = [(job.recipe.calibration, job.recipe.max_kl) for job in matrix.jobs]
    assert given == [(None, None), (text, None), (text, 0.1)]
    assert matrix.title == "tiny-gemma3 × xnnpack-fp32, gptq8, xnnpack-8da4w"


def test_a_vocabulary_reaches_every_recipe_with_its_languages_and_text(command, tiny, tmp_path):
    (text := tmp_path / "own.txt").write_text(passage("prose"))
    options = ["--vocabulary=320", "--languages=fr,en", "--languages=Hindi", "--calibration", text]
    matrix = command("convert", tiny(), "--recipe=pt2", "--recipe=xnnpack-8da4w", *options)
    given = [(r.vocabulary, r.languages, r.calibration) for r in (j.recipe for j in matrix.jobs)]
    assert given == 2 * [(320, ("en", "fr", "hi"), text)]


def test_a_device(command, tiny, tmp_path):
    assert command("convert", tiny(), "--device", "CPU").jobs[0].device == "cpu"
    assert command("convert", tiny()).jobs[0].device == "auto"
    (pipeline := tmp_path / "p.yaml").write_text(f"models: {{model: {tiny()}, device: cuda}}\n")
    assert command("run", pipeline, "--device=cpu").jobs[0].device == "cpu"


def test_base_and_force_reach_the_job(command, tmp_path):
    adapter, base = adapter_without_its_base(tmp_path)
    matrix = command("convert", adapter, "--base", base, "--force")
    assert matrix.planned[0].checkpoint.base.folder == base
    assert matrix.machine.forced
    (pipeline := tmp_path / "p.yaml").write_text(f"models: {base}\n")
    assert command("run", pipeline, "--force").machine.forced
    assert not command("run", pipeline).machine.forced


def test_a_waiver_reaches_the_job_beside_the_pipelines_own(command, tiny, tmp_path):
    (job,) = command("convert", tiny(), "--waive", "browser", "--waive=node").jobs
    assert job.gates.waive == ("browser", "node")
    pipeline = tmp_path / "p.yaml"
    pipeline.write_text(f"models: {tiny()}\ngates: {{waive: node}}\n")
    assert command("run", pipeline, "--waive=browser").jobs[0].gates.waive == ("browser", "node")


def test_gates_columns_and_a_scoring_reach_the_job(command, tiny, tmp_path):
    (task := tmp_path / "test.csv").write_text("Title,Body,Stars,Date\nGood,Very,5,May\n")
    columns = ["--prompt-column=Title", "--prompt-column=Body", "--answer-column=Stars"]
    gates = ["--gate=min_task_score=0.9", "--gate", "waive=node,browser, identical-greedy=true"]
    (job,) = command("convert", tiny(), "--task", task, "--scoring=chrF", *columns, *gates).jobs
    assert (job.columns, job.scoring) == (Columns(("title", "body"), "stars"), "chrf")
    assert (job.gates.min_task_score, job.gates.identical_greedy) == (0.9, True)
    assert (job.gates.waive, job.gates.max_kl) == (("browser", "node"), 0.05)
