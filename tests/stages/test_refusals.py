import pytest

from edgeproof.errors import InputError
from edgeproof.stages.execute import run_stage
from tests.jobs import build, planned
from tests.models import save, tiny_model

pytestmark = pytest.mark.in_process


@pytest.mark.parametrize(
    ("changes", "recipe", "message"),
    [
        pytest.param({}, {"base": "awq-gemm"}, "k_proj has 16", id="awq-gemm"),
        ({"head_dim": 12}, {"base": "onnx-fp32"}, "multiple of 8, and this model's is 12"),
        ({}, {"base": "xnnpack-8da4w", "group_size": 128}, "128 does not divide"),
    ],
)
def test_a_model_that_does_not_fit_its_recipe_is_refused_before_heavy_work(
    tmp_path, workspace, changes, recipe, message
):
    plan = planned(save(tiny_model(**changes), tmp_path / "model"), recipe)
    run_stage("export", plan, workspace)
    assert plan.stages[:2] == ["export", "accept"]
    with pytest.raises(InputError, match=message):
        run_stage("accept", plan, workspace)


def test_stages_cached_by_a_recipe_that_fits_do_not_let_a_gemm_misfit_through(tiny, workspace):
    build(tiny(), "xnnpack-8da8w")
    with pytest.raises(InputError, match="k_proj has 16"):
        build(tiny(), "awq-gemm")
