"""The room that an answer gets, in a runtime and in the original's batches."""

import json

import pytest
import torch

from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks import answering
from edgeproof.checks.answering import answer, answer_in_batches
from edgeproof.checks.original import TransformersRunner
from edgeproof.config.rows import RowFile
from edgeproof.data import questions as asking
from tests.models import save_tokenizer, tiny_model

REPLIES = {
    "Think": "<think>It may be yes, or no, or neither.</think>yes",
    "Ramble on": "yes, though it may be no, or neither.",
    "Say": "yes",
}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    save_tokenizer(folder)
    tokenizer, model = Tokenizer(folder), tiny_model("llama")
    chats = [[user(prompt), assistant(reply)] for prompt, reply in REPLIES.items()]
    texts = [torch.tensor([tokenizer.chat(chat, answer=False)]) for chat in chats]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(60):
        optimizer.zero_grad()
        sum(model(text, labels=text).loss for text in texts).backward()
        optimizer.step()
    rows = (json.dumps({"prompt": prompt, "expected": "yes"}) for prompt in REPLIES)
    (folder / "task.jsonl").write_text("\n".join(rows))
    return model, tokenizer, RowFile(folder / "task.jsonl")


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_thought_gets_the_whole_context_and_what_is_cut_off_is_marked(
    taught, monkeypatch, in_batches
):
    monkeypatch.setattr(asking, "ANSWER_TOKENS", 10)
    monkeypatch.setattr(answering, "STEPS", 7)
    model, tokenizer, task = taught

    def answered(context):
        asked = list(asking.questions(task, tokenizer, context))
        if in_batches:
            found = answer_in_batches(model, tokenizer, asked)
        else:
            runner = TransformersRunner(model, context, tokenizer.stop_ids)
            found = answer(runner, tokenizer, asked)
        return [row.answer for row in found.rows]

    thought, ramble, plain = answered(128)
    assert (thought.text, thought.content, thought.cut_off) == (REPLIES["Think"], "yes", False)
    assert (len(tokenizer.encode(ramble.text)), ramble.cut_off) == (10, True)
    assert (plain.content, plain.cut_off) == ("yes", False)
    thought, *_ = answered(len(tokenizer.chat([user("Think")])) + 16)
    assert ("yes" in thought.text, thought.content, thought.cut_off) == (True, "", True)
