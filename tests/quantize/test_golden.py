"""The quantiser's figures on a trained model. A change that moves one is a gain or a fault."""

import pytest

from tests.quantize.networks import quantized
from tests.trained import text_rows, trained_model

ROWS = text_rows(64, seed=1)
FOUR_BITS = {"base": "xnnpack-8da4w", "head_bits": 8, "bits_per_weight": 4.5}
TOLERANCE = 0.3
"""Another CPU's rounding leads training elsewhere, at most as far as another seed does."""


@pytest.mark.parametrize(
    ("keys", "kl"),
    [
        ({"methods": []}, 20e-4),
        ({"methods": ["tune"]}, 13e-4),
        ({"methods": ["search", "awq"]}, 13e-4),
        ({"methods": ["search", "gptq"]}, 3e-4),
        ({}, 3e-4),
        ({"bits_per_weight": None}, 0.6e-4),
    ],
)
def test_each_method_reaches_its_kl(keys, kl, tmp_path):
    record = quantized(trained_model(), FOUR_BITS | keys, ROWS, tmp_path)
    assert record.held_out_kl == pytest.approx(kl, rel=TOLERANCE)


def test_both_routes_make_the_same_choices_and_come_as_close(tmp_path):
    keys = {"base": "xnnpack-8da4w", "head_bits": 8}
    direct = quantized(trained_model(), keys, ROWS, tmp_path)
    fallback = quantized(trained_model(), keys | {"route": "second"}, ROWS, tmp_path)
    assert fallback.layers == direct.layers
    assert {layer.bits for layer in direct.layers} == {4, 8}
    assert fallback.held_out_kl == pytest.approx(direct.held_out_kl, rel=0.15)
