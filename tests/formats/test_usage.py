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
from transformers import AutoModelForCausalLM

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.example import QUESTION, answered_example, unanswered_example
from edgeproof.formats import FORMATS, get
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.programs import find_node
from edgeproof.publish.card import write_card
from edgeproof.records.evidence import Example
from tests.artifacts import manifest
from tests.formats.test_onnx import TOOLS
from tests.jobs import lowered
from tests.models import END_OF_TURN, EOS, TEMPLATE, TOOL_TEMPLATE, save, save_tokenizer, tiny_model

pytestmark = pytest.mark.in_process
MANUAL = Path(__file__).parents[2] / "docs/runtimes.md"
RECIPES = ("xnnpack-8da8w", "pt2", "awq", "awq-gemm")
CONTEXT = 256
TEMPLATES = {"tools": TOOL_TEMPLATE, "chat": TEMPLATE, "base": None}
TURN = "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>assistant\n"
PROMPTS = {
    "tools": "weather(town)\n<bos>" + TURN.format("Will it rain in Oslo?"),
    "chat": "<bos>" + TURN.format(QUESTION.messages[0]["content"]),
    "base": "<bos>The capital of France is",
}


def card(folder, recipe="xnnpack-8da8w", **changes):
    write_card(folder, manifest(recipe, **changes))
    return (folder / "README.md").read_text(encoding="utf-8")


def blocks(text):
    return [(each.info, each.content) for each in MarkdownIt().parse(text) if each.type == "fence"]


def visible(text):
    """Runners differ over lone bytes that are not printable ASCII."""
    return "".join(character for character in text if "!" <= character <= "~")


def talkative():
    """A random model could end its answer at once, and leave nothing to compare."""
    model = tiny_model("llama")
    model.lm_head.weight.data[[EOS, END_OF_TURN]] = 0
    return model


def card_of_a_file(kind, recipe, root):
    """The file's folder, the example that its checks find, and its card's snippets by language."""
    source = save(talkative(), root / "tiny", TEMPLATES[kind])
    quick = {"calibration_tokens": 1024} if "awq" in recipe else {}
    made = lowered(source, {"base": recipe} | quick, context=CONTEXT)
    folder = shutil.copytree(made, root / "file")
    name = manifest(recipe).recipe["format"]
    runner = get(name).load(FORMATS[name].model_files(folder)[0], CONTEXT)
    example = answered_example(runner, Tokenizer(folder))
    assert len(visible(example.answer)) > 10
    return folder, example, dict(blocks(card(folder, recipe, example=example)))


def printed_by(command, folder):
    """In a new process, where edgeproof has registered no kernel."""
    done = subprocess.run(command, cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace")


@pytest.mark.parametrize(
    ("template", "context", "kind"),
    [
        (TOOL_TEMPLATE, CONTEXT, "tools"),
        (TEMPLATE, CONTEXT, "chat"),
        (None, CONTEXT, "base"),
        ("{% if tools %}{{ raise_exception('No tools') }}{% endif %}" + TEMPLATE, CONTEXT, "chat"),
        ("{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE, 128, "chat"),
        ("{{ 'Be kind. ' * 50 }}" + TEMPLATE, 128, "base"),
    ],
    ids=["tools", "chat", "base", "tools refused", "tools too long", "chat too long"],
)
def test_the_example_is_the_fullest_prompt_that_fits(tmp_path, template, context, kind):
    save_tokenizer(tmp_path, template)
    example = unanswered_example(Tokenizer(tmp_path), context)
    assert example.prompt == PROMPTS[kind]
    assert (bool(example.messages), bool(example.tools)) == (kind != "base", kind == "tools")


def test_the_manual_has_the_examples_of_a_chat_models_cards_and_no_others(tmp_path):
    example = Example(prompt="", ids=[], messages=QUESTION.messages)
    cards = [card(tmp_path, recipe, example=example) for recipe in RECIPES]
    on_cards = {block for text in cards for block in blocks(text) if block[0] != "json"}
    assert {language for language, _ in on_cards} == {"kotlin", "swift", "tsx", "python"}
    assert set(blocks(MANUAL.read_text(encoding="utf-8"))) == on_cards


@pytest.mark.parametrize("kind", ["tools", "base"])
def test_the_executorch_snippet_prints_the_examples_answer(tmp_path, kind):
    folder, example, code = card_of_a_file(kind, "xnnpack-8da8w", tmp_path)
    printed = printed_by([sys.executable, "-c", code["python"]], folder)
    assert visible(printed).startswith(visible(example.answer))
    assert f'"prompt_tokens":{len(example.ids)},' in printed
    assert ("toolOpts" in code["tsx"]) == (kind == "tools")


def test_the_pt2_snippet_prints_the_original_s_next_token(tmp_path):
    folder, example, code = card_of_a_file("chat", "pt2", tmp_path)
    token = talkative()(torch.tensor([example.ids])).logits[0, -1].argmax()
    printed = printed_by([sys.executable, "-c", code["python"]], folder)
    assert printed == Tokenizer(folder).decode([token], special=True) + "\n"


@pytest.mark.parametrize(("recipe", "kind"), [("awq", "tools"), ("awq-gemm", "chat")])
def test_the_awq_snippet_answers_the_examples_prompt(tmp_path, recipe, kind):
    """It computes in 16 bits, where the example's answer is from fp32."""
    folder, example, code = card_of_a_file(kind, recipe, tmp_path)
    printed = printed_by([sys.executable, "-c", code["python"]], folder)
    message = ast.literal_eval(printed.splitlines()[-1])
    model, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([example.ids])
    answer = model.generate(ids, max_new_tokens=48, do_sample=False)[0, ids.shape[1] :].tolist()
    expected = Tokenizer(folder).decode(answer, special=kind == "tools")
    assert (message["role"], visible(message["content"])) == ("assistant", visible(expected))


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_onnx_snippet_prints_the_examples_answer(tmp_path, kind):
    folder, example, code = card_of_a_file(kind, "onnx-fp32", tmp_path)
    (tmp_path / "node_modules").symlink_to(javascript.install(TOOLS) / "node_modules")
    script = tmp_path / "snippet.mjs"
    script.write_text(f"const MODEL = {json.dumps(str(folder))};\n{code['js']}")
    answer = Tokenizer(folder).decode(example.answer_ids, special=kind == "tools")
    assert visible(answer) in visible(printed_by([find_node(), script], tmp_path))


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
    assert json.loads(code) == example.model_dump(exclude={"messages", "tools"})
    assert code.isascii()
    assert "<bos>" in code
    assert "<img" not in MarkdownIt().render(written)
