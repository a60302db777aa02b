import pytest

from edgeproof.errors import InputError
from edgeproof.stages.execute import run_stage
from edgeproof.workspace import Workspace
from tests.jobs import build, planned
from tests.models import save, tiny_model


@pytest.fixture(autouse=True)
def empty_workspace(tmp_path_factory, monkeypatch):
    """A stage that another test left in the cache would not run, and so would refuse nothing."""
    monkeypatch.setenv("EDGEPROOF_HOME", str(tmp_path_factory.mktemp("workspace")))


@pytest.mark.parametrize(
    ("changes", "recipe", "message"),
    [
        ({}, {"base": "awq-gemm"}, "k_proj has 16"),
        ({"head_dim": 12}, {"base": "onnx-fp32"}, "multiple of 8, and this model's is 12"),
        ({}, {"base": "xnnpack-8da4w", "group_size": 128}, "128 does not divide"),
        ({}, {"base": "xnnpack-8da4w", "max_size": 0.01}, "MB cannot be met"),
    ],
)
def test_a_model_that_does_not_fit_its_recipe_is_refused_by_whichever_stage_runs_first(
    tmp_path, changes, recipe, message
):
    plan, workspace = planned(save(tiny_model(**changes), tmp_path), recipe), Workspace.open()
    run_stage("export", plan, workspace)
    for stage in plan.stages[1 : plan.stages.index("lower") + 1]:
        with pytest.raises(InputError, match=message):
            run_stage(stage, plan, workspace)


def test_stages_cached_by_a_recipe_that_fits_do_not_let_a_misfit_through(tiny):
    build(tiny(), "xnnpack-8da8w")
    with pytest.raises(InputError, match="k_proj has 16"):
        build(tiny(), "awq-gemm")
