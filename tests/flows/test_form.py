"""What the form's values become, up to the point where jobs would start."""

import pytest

from edgeproof.flows import deployed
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
        ({"waive": "firefox"}, "waive"),
        ({"chat_template_kwargs": "enable_thinking=false"}, "chat_template_kwargs"),
    ],
)
def test_a_refusal_names_the_forms_field(tiny, values, field):
    state = deployed.convert.fn(**{"model": str(tiny())} | values)
    assert (state.name, state.message.partition(":")[0]) == ("Refused", field)
    assert "--" not in state.message


def test_blank_fields_are_not_set_and_the_others_reach_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(deployed, "Run", lambda matrix: matrix)
    monkeypatch.setattr(deployed, "run_matrix", lambda matrix: matrix)
    adapter, base = adapter_without_its_base(tmp_path)
    matrix = deployed.convert.fn(f"{adapter}\n", to="\n", base=f" {base}\n", force=True)
    (plan,) = matrix.planned
    assert (plan.checkpoint.base.folder, plan.job.targets) == (base, ())
    assert matrix.machine.forced
    (job,) = deployed.convert.fn(str(base), vocabulary=320, languages="fr, en").jobs
    assert (job.recipe.vocabulary, job.recipe.languages) == (320, ("en", "fr"))
    (job,) = deployed.convert.fn(str(base), waive="Node", chat_template_kwargs='{"a": 1}').jobs
    assert (job.gates.waive, job.chat_template_kwargs) == (("node",), {"a": 1})
    assert deployed.run.fn({"models": str(base)}, force=True).machine.forced
