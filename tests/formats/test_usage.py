"""The examples on cards and in the manual."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from transformers import AutoTokenizer

from edgeproof.checks.decoding import greedy
from edgeproof.formats.executorch.runner import PteRunner
from edgeproof.publish.card import write_card
from edgeproof.records.evidence import Example
from tests.artifacts import manifest
from tests.jobs import lowered
from tests.models import TEMPLATE, save, tiny_model

MANUAL = Path(__file__).parents[2] / "docs/runtimes.md"
RECIPES = ("xnnpack-8da8w", "pt2", "awq", "awq-gemm")
CAPITAL = "The capital of France is"


def card(folder, recipe="xnnpack-8da8w", **changes):
    write_card(folder, manifest(recipe, **changes))
    return (folder / "README.md").read_text(encoding="utf-8")


def blocks(text):
    return [(each.info, each.content) for each in MarkdownIt().parse(text) if each.type == "fence"]


def run_snippet(source, recipe, folder):
    """In a new process, where edgeproof has registered no kernel."""
    quick = {"calibration_tokens": 1024} if "awq" in recipe else {}
    shutil.copytree(lowered(source, {"base": recipe} | quick), folder)
    (code,) = [code for language, code in blocks(card(folder, recipe)) if language == "python"]
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace")


def test_the_manual_has_the_cards_examples_and_no_others(tmp_path):
    on_cards = {block for recipe in RECIPES for block in blocks(card(tmp_path, recipe))}
    assert {language for language, _ in on_cards} == {"kotlin", "swift", "tsx", "python"}
    assert set(blocks(MANUAL.read_text(encoding="utf-8"))) == on_cards


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (TEMPLATE, "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>assistant\n"),
        (None, "<bos>{}"),
    ],
    ids=["chat", "base"],
)
def test_the_executorch_snippet_prints_the_file_s_answer(tmp_path, template, prompt):
    source, folder = save(tiny_model("llama"), tmp_path / "tiny", template), tmp_path / "file"
    printed = run_snippet(source, "xnnpack-8da8w", folder)
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer.encode(prompt.format("Why is the sky blue?"), add_special_tokens=False)
    runner = PteRunner(folder / "model.pte", 128)
    answer = tokenizer.decode(greedy(runner, ids, runner.stop_ids, 64))

    def visible(text):  # The runner drops lone bytes that are not printable ASCII.
        return "".join(character for character in text if "!" <= character <= "~")

    assert visible(answer)
    assert visible(printed).startswith(visible(answer))
    assert f'"prompt_tokens":{len(ids)},' in printed


def test_the_pt2_snippet_prints_the_original_s_next_token(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    token = tiny_model()(torch.tensor([tokenizer.encode(CAPITAL)])).logits[0, -1].argmax()
    assert run_snippet(tiny(), "pt2", tmp_path / "artifact") == tokenizer.decode(token) + "\n"


@pytest.mark.parametrize("recipe", ["awq", "awq-gemm"])
def test_the_awq_snippet_continues_its_prompt(tiny, tmp_path, recipe):
    last = run_snippet(tiny("llama"), recipe, tmp_path / "artifact").splitlines()[-1]
    (result,) = ast.literal_eval(last)
    assert result["generated_text"].partition(CAPITAL)[2]


def test_a_card_states_what_an_app_needs(tmp_path):
    text = card(tmp_path, runtime={"executorch": "1.4.0"}, metrics={"ram_mb": 1234.0})
    assert "ExecuTorch 1.4.0 or later" in text
    assert "1234 MB of RAM" in text
    older = card(tmp_path, runtime={}, metrics={}, example=None)
    assert not any(words in older for words in ("or later", "RAM", "Test your app"))


@pytest.mark.parametrize("recipe", ["xnnpack-8da8w", "pt2"])
@pytest.mark.parametrize(("ring", "window"), [(True, 512), (True, None), (False, 512)])
def test_only_a_ring_s_card_has_its_limit(tmp_path, recipe, ring, window):
    described = manifest(recipe, window=window)
    write_card(tmp_path, described.but(recipe=described.recipe | {"ring_cache": ring}))
    text, limited = (tmp_path / "README.md").read_text(encoding="utf-8"), bool(ring and window)
    assert ("past 512 tokens" in text) == ("only to position 0" in text) == limited
    assert ("useLLMChatSession" in text) == (recipe != "pt2" and not limited)


def test_the_example_stays_text_and_copies_exactly(tmp_path):
    text = '<bos>  a\\u003c"\r\n```\n# h <img src=x> &lt; {{ 1 }} \x1b[2J\u202e café 🙂\n'
    example = Example(prompt=text, ids=[2, 7], answer=f"\n{text}", answer_ids=[9, 1])
    written = card(tmp_path, example=example)
    (code,) = [code for language, code in blocks(written) if language == "json"]
    assert json.loads(code) == example.model_dump()
    assert code.isascii()
    assert "<bos>" in code
    assert "<img" not in MarkdownIt().render(written)
