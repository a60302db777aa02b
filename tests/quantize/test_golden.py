"""The quantiser's figures on a trained model. A change that moves one is a gain or a fault."""

import pytest

from edgeproof.quantize.graph_network import GraphPass
from tests.quantize.networks import quantized
from tests.trained import text_rows, trained_model

ROWS = text_rows(64, seed=1)
FOUR_BITS = {"base": "xnnpack-8da4w", "head_bits": 8, "bits_per_weight": 4.5}
TOLERANCE = 0.12
"""Other vector instructions round some weights the other way, which moves a KL by up to 4%."""


@pytest.mark.parametrize(
    ("keys", "kl"),
    [
        ({"methods": []}, 34.5e-4),
        ({"methods": ["search", "awq"]}, 28.5e-4),
        ({"methods": ["search", "gptq"]}, 7.2e-4),
        ({}, 8.1e-4),
        ({"bits_per_weight": None}, 4.1e-4),
    ],
)
def test_each_method_reaches_its_kl(keys, kl, tmp_path):
    record = quantized(trained_model(), FOUR_BITS | keys, ROWS, tmp_path)
    assert record.held_out_kl == pytest.approx(kl, rel=TOLERANCE)


def at_four_bits(record):
    return [layer for layer in record.layers if layer.bits == 4]


def test_both_routes_make_the_same_choices_and_come_as_close(tmp_path, monkeypatch):
    """But for the residual stream, which only a graph shows."""
    monkeypatch.setattr(GraphPass, "residual_of", lambda self, unit: None)
    keys = {"base": "xnnpack-8da4w", "head_bits": 8, "group_size": 32}
    direct = quantized(trained_model(), keys, ROWS, tmp_path)
    fallback = quantized(trained_model(), keys | {"route": "second"}, ROWS, tmp_path)
    assert fallback.bits_per_weight == direct.bits_per_weight
    assert at_four_bits(fallback) == at_four_bits(direct)
    assert {layer.bits for layer in direct.layers} == {4, 8}
    assert fallback.held_out_kl == pytest.approx(direct.held_out_kl, rel=0.15)
