import pytest
import torch

import edgeproof
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.cli.chat import in_terminal
from tests.jobs import lowered
from tests.models import END_OF_TURN, EOS, tiny_model
from tests.vocabularies import with_sentencepiece

pytestmark = pytest.mark.in_process

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]


def original_answer(tokenizer, count):
    prompt = torch.tensor([tokenizer.chat(CHAT)])
    written = tiny_model().generate(prompt, max_new_tokens=count, eos_token_id=[EOS, END_OF_TURN])
    return tokenizer.decode(written[0, prompt.shape[1] :].tolist(), special=True).rstrip("\ufffd")


@pytest.mark.parametrize("recipe", ["xnnpack-fp32", "pt2", "onnx-fp32"])
def test_every_format_answers_as_the_original_does(tiny, recipe):
    model, tokenizer = edgeproof.load(lowered(tiny(), recipe)), Tokenizer(tiny())
    assert (model.context, model.encode(CHAT)) == (128, tokenizer.chat(CHAT))
    assert model.encode("Hi") == tokenizer.chat([{"role": "user", "content": "Hi"}])
    expected = tiny_model()(torch.tensor([model.encode(CHAT)])).logits[0, -1]
    for prompt in (CHAT, model.encode(CHAT)):
        torch.testing.assert_close(model.logits(prompt), expected, atol=1e-4, rtol=0)
    pieces = list(model.stream(CHAT, max_tokens=12))
    assert len(pieces) > 1
    assert "".join(pieces) == model.generate(CHAT, max_tokens=12) == original_answer(tokenizer, 12)


def test_an_awq_checkpoint_loads_too(tiny):
    model = edgeproof.load(lowered(tiny(), {"base": "awq", "calibration_tokens": 1024}))
    with torch.no_grad():
        p = tiny_model()(torch.tensor([model.encode(CHAT)])).logits[0, -1].log_softmax(-1)
    assert 0 < (p.exp() * (p - model.logits(CHAT).log_softmax(-1))).sum() < 0.2


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "A prompt is"),
        (["Hi"], "A prompt is"),
        ([384], "A prompt is"),
        ([5] * 128, "give 1 to 127"),
    ],
)
def test_a_prompt_that_cannot_be_answered(tiny, prompt, message):
    with pytest.raises(edgeproof.InputError, match=message):
        edgeproof.load(lowered(tiny())).stream(prompt)


def test_a_stream_does_not_go_on_from_anothers_cache(tiny):
    model = edgeproof.load(lowered(tiny()))
    next(stream := model.stream(CHAT))
    model.logits("Hi")
    with pytest.raises(edgeproof.InputError, match="Finish each stream first"):
        next(stream)


def test_bytes_that_are_no_character_do_not_end_a_stream(tiny, tmp_path, monkeypatch):
    source = with_sentencepiece(tiny(), tmp_path / "source")
    model = edgeproof.load(lowered(source))
    pieces = ["<0xC3>", "<0xA9>", "<0xFF>", "a"]
    tokens = [Tokenizer(lowered(source)).backend.token_to_id(piece) for piece in pieces]
    monkeypatch.setattr("edgeproof.formats.loaded.greedy_tokens", lambda *_: iter(tokens))
    assert model.generate([5]) == "é\ufffda"


def test_chat_takes_a_system_prompt(tiny, capsys, monkeypatch):
    monkeypatch.setattr("edgeproof.cli.chat.printable", str)
    in_terminal(lowered(tiny()), "Be brief.", "Name a river.", None, 12)
    assert capsys.readouterr().out == original_answer(Tokenizer(tiny()), 12) + "\n"


def test_chat_blames_a_system_prompt_that_leaves_no_room(tiny):
    with pytest.raises(edgeproof.InputError, match=r"holds 128\. Shorten the system prompt"):
        in_terminal(lowered(tiny()), "7 " * 200, "Hi", None, 12)
