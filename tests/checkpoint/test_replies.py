"""Answers in each family's own spelling, as its released template writes them."""

import pytest

from edgeproof.checkpoint.replies import Call, Reply, ReplyParser
from edgeproof.checkpoint.stop_strings import until_stop
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from tests.formats.gguf.files import released
from tests.models import TEMPLATE, save_tokenizer

TYPES = {"town": "string", "days": "integer", "code": "string", "hours": "array"}
PARAMETERS = {"type": "object", "properties": {k: {"type": v} for k, v in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": PARAMETERS}}
    for name in ("weather", "delete_all")
]
CALLS = (
    Call("weather", {"town": "Tromsø, {N}", "days": 2, "code": "007", "hours": [1, 2]}),
    Call("delete_all", {}),
)
OWN = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>"
    "{% endfor %}",
)


def tokenizer_with(template, folder):
    save_tokenizer(folder, template)
    return Tokenizer(folder)


@pytest.mark.parametrize(
    ("name", "end", "count"),
    [
        ("google-gemma-4-31B-it", "<|tool_response>", 2),
        ("LFM2.5-8B-A1B", "<|im_end|>", 2),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "<eos>", 2),
        ("mistralai-Mistral-Nemo-Instruct-2407", "<eos>", 2),
        ("Qwen3.5-4B", "<|im_end|>", 2),
        ("Qwen-Qwen3-0.6B", "<|im_end|>", 2),
        ("ibm-granite-granite-4.0", "<|end_of_text|>", 2),
        ("meta-llama-Llama-3.2-3B-Instruct", "<|eot_id|>", 1),
        (None, "<end_of_turn>", 2),
    ],
)
def test_calls_come_back_from_the_text_that_a_template_writes(tmp_path, name, end, count):
    tokenizer = tokenizer_with(released(name) if name else OWN, tmp_path)
    message = Reply("", calls=CALLS[:count]).message()
    prompt = tokenizer.render([user("Zq")], True, TOOLS)
    # Gemma 4's prompt ends in an empty thought, which a finished turn lacks.
    prompt = prompt.removesuffix("<|channel>thought\n<channel|>")
    written = tokenizer.render([user("Zq"), message], False, TOOLS).removeprefix(prompt)
    reply = ReplyParser(tokenizer).parse(written.rpartition(end)[0], prompt, TOOLS)
    assert reply.message() == message


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", "", Reply("Yes.", "Hm.")),
        ("Hm.</think>Yes.", "assistant\n<think>\n", Reply("Yes.", "Hm.")),
        ("[THINK]Hm.[/THINK]Yes.", "", Reply("Yes.", "Hm.")),
        ("<|channel>thought\nHm.<channel|>Yes.", "", Reply("Yes.", "Hm.")),
        ("Hm.</think>Yes.", "", Reply("Yes.", "Hm.")),
        ("<think>It is yes", "", Reply("", "It is yes")),
        ("Write <think> first.", "", Reply("Write <think> first.")),
        ('{"name": "Ada", "parameters": {}}', "", Reply('{"name": "Ada", "parameters": {}}')),
        (
            'On it. <tool_call>{"name": "a", "arguments": "{\\"b\\": 1}"}</tool_call>',
            "",
            Reply("On it.", calls=(Call("a", {"b": 1}),), syntax="Hermes"),
        ),
    ],
)
def test_thoughts_text_and_calls_are_told_apart(tmp_path, text, prompt, expected):
    assert ReplyParser(tokenizer_with(TEMPLATE, tmp_path)).parse(text, prompt) == expected


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "a", "arguments": {}}',
        '<tool_call>{"name": "a", "arguments": "rm -rf /"}</tool_call>',
        '[TOOL_CALLS][{"name": "a", "arguments": {}}',
        "[TOOL_CALLS]a[ARGS]{}[TOOL_CALLS]b",
        '<tool_call><function=a></function></tool_call><tool_call>{"name": "b"}</tool_call>',
        "<|tool_call_start|>[a(b=1)<|tool_call_end|>",
    ],
)
def test_a_malformed_call_stays_text(tmp_path, text):
    message = ReplyParser(tokenizer_with(TEMPLATE, tmp_path)).parse(text).message()
    assert message == assistant(text)


def test_a_stop_string_is_found_across_pieces_and_its_look_alikes_are_kept():
    assert list(until_stop(["a <", "b <|en", "d|> c"], ["<|end|>"])) == ["a ", "<b "]
    assert "".join(until_stop(["a <|e"], ["<|end|>"])) == "a <|e"
