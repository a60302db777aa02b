"""Which of an ExecuTorch file's matrices get one scale a row."""

import pytest

from edgeproof.config.recipe import Recipe
from edgeproof.formats.executorch.traits import GROUPS_4, ROWS_4, ROWS_8
from edgeproof.quantize.pace import allocate_at_pace
from edgeproof.quantize.size import SizeModel
from tests.quantize.networks import scheme
from tests.quantize.shapes import GEMMA, SMOLLM2, random_costs

ERRORS = {ROWS_4: 1.54, GROUPS_4: 1, ROWS_8: 0.005}
"""As measured on SmolLM2-135M."""


def share_in_rows(inventory, route="direct", **keys):
    recipe = Recipe.model_validate({"base": "xnnpack-8da4w", **keys})
    sizes = SizeModel(inventory, scheme(recipe, route))
    costs = random_costs(sizes, ERRORS.get)
    del costs["lm_head"]
    choice = allocate_at_pace(sizes, costs, sizes.narrowest, sizes.first_limit(recipe))
    if not keys:
        assert sizes.bits_per_weight(choice) == pytest.approx(5.24, abs=0.01)
    in_rows = [matrix.size for matrix in inventory.blocks if choice[matrix.name] == ROWS_4]
    return sum(in_rows) / sizes.block_weights


def test_rows_are_taken_for_speed_only_where_the_blocks_take_most_of_the_time():
    assert share_in_rows(GEMMA) < share_in_rows(SMOLLM2) < 0.5


@pytest.mark.parametrize(
    "keys",
    [
        {"max_size": 99},
        {"bits_per_weight": 5.25},
        {"group_size": 32},
        {"methods": ["gptq"]},
        {"route": "second"},
    ],
)
def test_no_rows_are_taken_under_a_limit_or_without_a_rotation(keys):
    assert share_in_rows(SMOLLM2, **keys) == 0
