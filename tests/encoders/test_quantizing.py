"""What the quantiser is shown of an encoder."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from edgeproof.encoders.calibration import LONG_ROW, calibration_rows
from edgeproof.encoders.packing import Unpacked, in_rows
from edgeproof.encoders.sidecars import load_program
from edgeproof.encoders.smoothing import _sample
from tests.encoders import sources
from tests.jobs import planned


def test_calibration_has_short_texts_and_reaches_the_last_position(workspace, tmp_path):
    model = sources.tiny_encoder("bert", "embedder", max_position_embeddings=LONG_ROW)
    source = sources.save(tmp_path / "long", model=model)
    sources.write(source / "sentence_bert_config.json", {"max_seq_length": LONG_ROW})
    plan = planned(source, "onnx-q8", context=LONG_ROW)
    program = load_program(plan.checkpoint, plan.context, tmp_path / "sidecars")
    rows = Unpacked.of(calibration_rows(program, None, 4 * LONG_ROW, seed=0))
    assert rows.positions.max() == LONG_ROW - 1
    assert rows.texts.flatten().bincount().median() < LONG_ROW / 2


def test_smoothing_is_judged_on_a_row_with_an_outlier_wherever_it_is():
    weight = torch.randn(1024, 8, generator=torch.Generator().manual_seed(0))
    weight[99, 3] = 50
    sample = _sample(weight)
    assert len(sample) < len(weight) / 3
    assert (sample == weight[99]).all(1).any()
    assert 0.8 < sample.square().sum() / weight.square().sum() < 1.2


@pytest.mark.parametrize("limit", [31, 50, 51, 85, 127, 128, 254, 255, 256])
def test_no_packed_text_grows_past_the_limit(limit):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    rows = Unpacked.of(torch.tensor(list(in_rows([tokenizer.encode("a " * limit)] * 20, 256))))
    assert rows.positions.shape[1] == 256
    assert rows.positions.max() < limit
