import copy

import pytest
import torch

from benchmarks.support_models import tiny_model
from edgeproof.checkpoint.widen import CASTING_FAMILIES, widen_on_use


@pytest.mark.parametrize("family", [*CASTING_FAMILIES, "jamba", "llama"])
def test_16_bit_weights_give_the_logits_of_their_fp32_copy(family):
    stored = tiny_model(family).eval()
    stored.set_experts_implementation("eager")  # As checkpoints are loaded.
    for parameter in stored.parameters():
        parameter.data = parameter.data.bfloat16()
    whole = copy.deepcopy(stored).float()
    widen_on_use(stored)
    tokens = torch.arange(3, 9)[None]
    with torch.no_grad():
        actual, expected = (model(tokens, use_cache=False).logits for model in (stored, whole))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
