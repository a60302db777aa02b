"""What the form's values become, up to the point where jobs would start."""

import pytest

from edgeproof.checks.probes import passage
from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.config.rows import Columns
from edgeproof.config.served import ALLOWED_FILES, allowing
from edgeproof.flows import deployed
from edgeproof.service.deploy import deployments
from tests.flows.adapters import adapter_without_its_base


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ({"recipes": []}, "recipes"),
        ({"to": "one\ntwo"}, "to"),
        ({"to": "ftp://host/folder"}, "to"),
        ({"model": " "}, "model"),
        ({"context": 100_000}, "context"),
        ({"vocabulary": 5}, "vocabulary"),
        ({"vocabulary": 320, "languages": "elvish"}, "languages"),
        ({"max_size": -1}, "max_size"),
        ({"budget": "lenient"}, "budget"),
        ({"attempts": 99}, "attempts"),
        ({"sizes": "65, large"}, "sizes"),
        ({"waive": "firefox"}, "waive"),
        ({"gates": "0.9"}, "gates"),
        ({"gates": "min_task_scor=0.9"}, "gates.min_task_scor"),
        ({"scoring": "fuzzy"}, "scoring"),
        ({"answer_column": "label"}, "answer_column"),
        ({"chat_template_kwargs": "enable_thinking=false"}, "chat_template_kwargs"),
    ],
)
def test_a_refusal_names_the_forms_field(tiny, values, field):
    state = deployed.convert.fn(**{"model": str(tiny())} | values)
    assert (state.name, state.message.partition(":")[0]) == ("Refused", field)
    assert "--" not in state.message


@pytest.fixture
def _stop_at_the_matrix(monkeypatch):
    monkeypatch.setattr(deployed, "Run", lambda matrix: matrix)
    monkeypatch.setattr(deployed, "run_matrix", lambda matrix: matrix)


@pytest.mark.usefixtures("_stop_at_the_matrix")
def test_blank_fields_are_not_set_and_the_others_reach_the_job(tmp_path):
    adapter, base = adapter_without_its_base(tmp_path)
    matrix = deployed.convert.fn(f"{adapter}\n", to="\n", base=f" {base}\n", force=True)
    (plan,) = matrix.planned
    assert (plan.checkpoint.base.folder, plan.job.targets) == (base, ())
    assert matrix.machine.forced
    (job,) = deployed.convert.fn(str(base), vocabulary=320, languages="fr, en").jobs
    assert (job.recipe.vocabulary, job.recipe.languages) == (320, ("en", "fr"))
    (job,) = deployed.convert.fn(str(base), waive="Node", chat_template_kwargs='{"a": 1}').jobs
    assert (job.gates.waive, job.chat_template_kwargs) == (("node",), {"a": 1})
    (text := tmp_path / "train.txt").write_text(passage("prose"))
    values = {"max_size": 9, "vocabulary": "auto", "calibration": f"{text}\n", "budget": "4bit"}
    (job,) = deployed.convert.fn(str(base), attempts=0, **values).jobs
    assert job.recipe.model_dump(include=set(values)) == values | {"calibration": text}
    assert job.attempts == 0
    assert deployed.run.fn({"models": str(base)}, force=True).machine.forced


@pytest.mark.usefixtures("_stop_at_the_matrix")
def test_the_form_is_held_to_the_deployed_pipeline(tiny, tmp_path):
    (task := tmp_path / "test.csv").write_text("review,stars\nGood,5\n")
    (other := tmp_path / "other.csv").write_text("text,label\nBad,1\n")
    keys = {
        "models": {"model": str(tiny()), "gates": {"max_late_ratio": 1.5}},
        "recipes": {"base": "xnnpack-8da8w", "gates": {"min_top1": 0.95}},
        "gates": {"min_task_score": 0.9, "max_kl": 0.01, "waive": "node"},
        "targets": {"to": str(tmp_path / "out"), "max_regression": 0.1},
        "task": task,
        "attempts": 1,
        "scoring": "exact",
        "prompt_column": "review",
        "answer_column": "stars",
    }
    form, _ = deployments(document.validate(Pipeline, keys))

    def job(model, **values):
        (job,) = deployed.convert.fn(
            str(model), pipeline=form.parameters["pipeline"], **values
        ).jobs
        return job

    same = job(tiny(), to=str(tmp_path / "out"), waive="browser")
    gates = same.gates
    assert (gates.min_task_score, gates.max_kl, gates.min_top1) == (0.9, 0.01, 0.95)
    assert (gates.max_late_ratio, gates.waive) == (1.5, ("browser", "node"))
    assert (same.task, same.scoring, same.columns) == (task, "exact", Columns(("review",), "stars"))
    assert same.targets[0].max_regression == 0.1
    assert (same.attempts, job(tiny(), attempts=0).attempts) == (1, 0)
    wider = job(tiny(), budget="4bit").gates
    assert (gates.max_perplexity_ratio, wider.max_perplexity_ratio) == (1.1, 1.35)
    assert (wider.min_top1, wider.max_kl) == (0.95, 0.01)

    another = job(tiny("llama"), task=str(other), scoring="chrf", gates="max_kl = 0.02")
    gates = another.gates
    assert (gates.min_task_score, gates.max_kl, gates.max_late_ratio) == (0.9, 0.02, 2)
    assert (another.task, another.scoring, another.columns) == (other, "chrf", Columns())


@pytest.mark.usefixtures("_stop_at_the_matrix")
def test_a_runs_parameters_cannot_choose_the_code_that_runs(tiny, tmp_path, monkeypatch):
    (task := tmp_path / "test.csv").write_text("text,label\nGood,5\n")
    ran, file = tmp_path / "ran", tmp_path / "mine.py"
    file.write_text(f"open({str(ran)!r}, 'w').close()\ndef score(answer): return 1")
    given = {"task": str(task), "scoring": str(file)}
    keys = {"models": str(tiny()), **given}
    monkeypatch.delenv(ALLOWED_FILES, raising=False)
    states = (
        deployed.convert.fn(str(tiny()), **given),
        deployed.convert.fn(str(tiny()), pipeline=keys),
        deployed.run.fn(keys),
    )
    assert all(state.message.startswith("scoring: this worker may not run") for state in states)
    assert not ran.exists()
    monkeypatch.setenv(ALLOWED_FILES, allowing(Pipeline(**keys))[ALLOWED_FILES])
    assert deployed.convert.fn(str(tiny()), **given).jobs[0].scoring.path == file
    assert ran.exists()
