"""Files in llama-server and Ollama, of models that know their chats by heart."""

import json
import shlex

import pytest
import tokenizers
import torch
from edgeproof_llama import gguf
from typer.testing import CliRunner

import edgeproof
from edgeproof.checkpoint.tokenizer import assistant, user
from edgeproof.checks.example import answered_example
from edgeproof.checks.probes import SHORT_EXCHANGES
from edgeproof.checks.verdict import judge
from edgeproof.cli.commands import app
from edgeproof.config.gates import BUDGETS
from edgeproof.config.rows import RowFile
from edgeproof.errors import InputError
from edgeproof.formats.gguf import fp16_range, llama_server, writer
from edgeproof.formats.gguf.llama_server import CALLS, PROMPTS, STOPS, TEXT, TOKENS
from edgeproof.formats.gguf.ollama import checks as ollama
from edgeproof.formats.gguf.requests import requests_for
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.runtime import check_runtime
from edgeproof.formats.gguf.serving import serving_of
from edgeproof.formats.interface import Subject
from edgeproof.publish.card import write_card
from edgeproof.records.evidence import Serving
from tests import artifacts, models
from tests.formats.gguf.files import changed, exported, released, written
from tests.jobs import lowered
from tests.vocabularies import edit

pytestmark = pytest.mark.in_process

CONTEXT = 512
QUESTION = SHORT_EXCHANGES[0][0]
WITH_TOOLS = (
    "{{ bos_token }}{% if tools %}<start_of_turn>tools\n{% for t in tools %}{{ t | tojson }}"
    "{% endfor %}<end_of_turn>\n{% endif %}{% for m in messages %}<start_of_turn>{{ m.role }}\n"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)
ROOM = {"room": {"description": "Where.", "type": "string"}}
LAMP = {"name": "lamp", "description": "On.", "parameters": {"type": "object", "properties": ROOM}}
TOOLS = [{"type": "function", "function": LAMP}]
CALL = {"type": "function", "function": {"name": "lamp", "arguments": {"room": "hall"}}}
ROWS = [
    {"messages": [user("Light the hall."), assistant("") | {"tool_calls": [CALL]}], "tools": TOOLS},
    {"messages": [user("Sort: good."), assistant("It is <kind>.")]},
    {"messages": [user(QUESTION), assistant("Yes.")]},
]


def taught(folder, template, rows, added=()):
    """A checkpoint that knows these rows by heart."""
    model = models.tiny_model("llama", vocab_size=400, initializer_range=0.05)
    models.save(model, folder, template)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(added))
    backend.save(str(folder / "tokenizer.json"))
    source = exported(folder, folder.with_name("untaught")).tokenizer
    texts = [torch.tensor([source.chat(row["messages"], False, row.get("tools"))]) for row in rows]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(60):
        sum(model(text, labels=text).loss for text in texts).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def checked(file, export, task=None):
    subject = Subject(file, CONTEXT, export.tokenizer, export.model, file.parent, task)
    evidence = check_runtime(subject)
    return evidence, {each.name: judge(each, BUDGETS["fp16"]) for each in evidence.measurements}


def failures(checks):
    return {name: check.detail for name, check in checks.items() if check.status == "failed"}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    root = tmp_path_factory.mktemp("caller")
    source = taught(root / "caller", WITH_TOOLS, ROWS, ["<tool_call>", "</tool_call>", "<kind>"])
    (root / "task.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    export = exported(source, root / "work", context=CONTEXT, tools=TOOLS)
    return written(export), export, RowFile(root / "task.jsonl")


def test_both_servers_give_the_trainings_prompts_and_return_calls_and_labels(caller):
    evidence, checks = checked(*caller)
    names = (PROMPTS, TOKENS, TEXT, STOPS, CALLS, ollama.PROMPTS, ollama.TOKENS, ollama.ANSWERS)
    assert {name: checks[name].status for name in names} == dict.fromkeys(names, "passed")
    assert evidence.serving == Serving(ollama=True, ollama_tools=True)
    assert not evidence.warnings


def test_a_label_that_the_server_hides_fails(caller, tmp_path):
    file, export, task = caller
    kinds = gguf.GGUFReader(file).fields["tokenizer.ggml.token_type"].contents()
    kinds[export.tokenizer.backend.token_to_id("<kind>")] = gguf.TokenType.CONTROL
    _, checks = checked(
        changed(file, tmp_path / "other.gguf", ggml__token_type=kinds), export, task
    )
    assert list(failures(checks)) == [TEXT]
    assert "with line 2 of the task, it hides <kind>" in checks[TEXT].detail
    assert checks[ollama.PROMPTS].status == "not applicable"


def test_a_template_that_loses_tools_and_calls_fails_in_the_server(caller, tmp_path):
    file, export, task = caller
    blind = WITH_TOOLS.replace("m.tool_calls or []", "[]")
    _, checks = checked(changed(file, tmp_path / "other.gguf", chat_template=blind), export, task)
    assert "with a tool call" in failures(checks)[PROMPTS]
    assert "the model wrote 1 call(s), and it returns 0" in failures(checks)[CALLS]


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("{{ if .ToolCalls }}<tool_call>", "{{ if .ToolCalls }}<other>", ollama.ANSWERS),
        ('{{ ": " }}', '{{ ":" }}', ollama.PROMPTS),
    ],
)
def test_a_wrong_modelfile_fails_in_ollama(caller, tmp_path, old, new, name):
    file, export, task = caller
    (tmp_path / file.name).symlink_to(file)
    (tmp_path / "Modelfile").write_text(file.with_name("Modelfile").read_text().replace(old, new))
    failed = failures(checked(tmp_path / file.name, export, task)[1])
    assert name in failed
    assert all(each.startswith("Ollama") for each in failed)


def test_servers_that_run_other_weights_than_the_checked_ones_fail(caller, tmp_path):
    file, export, _ = caller
    source, serving = export.tokenizer, serving_of(export.tokenizer)
    other = written(exported(file.parents[2] / "caller", tmp_path / "work"))
    tensors = gguf.GGUFReader(other, "r+").tensors
    next(each for each in tensors if each.name == "output.weight").data[:] *= -1
    runner, requests = GgufRunner(file, CONTEXT), requests_for(source, [], CONTEXT)[:1]
    found, served = llama_server.check_llama_server(other, runner, source, serving, requests)
    modelfile = file.with_name("Modelfile").read_text()
    found += ollama.check_ollama(other, modelfile, runner, source, serving, requests, served)
    assert {TOKENS, ollama.TOKENS} <= {each.name for each in found if each.status == "failed"}


def test_the_cards_request_gets_a_reply_from_the_server(caller, tmp_path):
    file, export, _ = caller
    example = answered_example(GgufRunner(file, CONTEXT), export.tokenizer)
    (tmp_path / "tiny-Q8_0.gguf").touch()
    write_card(tmp_path, artifacts.manifest("gguf-q8", serving=Serving(), example=example))
    card = (tmp_path / "README.md").read_text()
    (command,) = (line for line in card.splitlines() if line.startswith("curl"))
    request = json.loads(shlex.split(command)[-1])
    with llama_server.llama_server(file, CONTEXT, []) as server:
        reply = server.post("/v1/chat/completions", request | {"max_tokens": 1})
    assert request["tools"]
    assert reply["usage"]["prompt_tokens"] == len(example.ids)
    assert "ollama create" not in card


def test_load_and_chat_give_parsed_calls(caller, tmp_path):
    folder = caller[0].parent
    message = edgeproof.load(folder).respond("Light the hall.", tools=TOOLS)
    assert message == assistant("") | {"tool_calls": [CALL | {"id": "call00001"}]}
    (tmp_path / "tools.json").write_text(json.dumps([LAMP]), encoding="utf-8-sig")
    command = ["chat", str(folder), "--tools", str(tmp_path / "tools.json"), "--max-tokens", "60"]
    printed = CliRunner().invoke(app, command, input="Light the hall.\nDone.\n").stdout
    assert printed.startswith('<tool_call>{"name": "lamp", "arguments": {"room": "hall"}}</tool_')
    assert printed.partition("</tool_call>\n")[2].strip()  # It answers the result too.


def test_a_turn_that_ends_in_plain_text_stops_where_a_runtime_can(tmp_path):
    template = models.TEMPLATE.replace("<end_of_turn>", "<|done|>")
    rows = [{"messages": [*ROWS[2]["messages"], user("And?"), assistant("No.")]}]
    source = taught(tmp_path / "texts", template, rows)
    export = exported(source, tmp_path / "work", context=CONTEXT)
    file = written(export)
    evidence, checks = checked(file, export)
    assert (failures(checks), checks[STOPS].status) == ({}, "passed")
    assert evidence.serving.flags == ["--reverse-prompt", "<|done|>"]
    assert "end in the text <|done|>" in evidence.warnings[0]
    assert edgeproof.load(file).generate(QUESTION) == "Yes."

    requests = requests_for(export.tokenizer, [], CONTEXT)
    runner = GgufRunner(file, CONTEXT)
    untold, _ = llama_server.check_llama_server(file, runner, export.tokenizer, Serving(), requests)
    assert [each.name for each in untold if each.status == "failed"] == [STOPS]
    with pytest.raises(InputError, match=r"ends its turns with <\|done\|>, which is several"):
        lowered(str(source), "xnnpack-fp32")


def test_a_matrix_whose_input_overflows_fp16_stays_in_fp32_or_fails(tmp_path, monkeypatch):
    model = models.tiny_model("llama")
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight.data[3] *= 400
    mlp.up_proj.weight.data[3] *= 400
    mlp.down_proj.weight.data[:, 3] /= 2000
    source = models.save(model, tmp_path / "huge")

    def verdict(folder):
        export = exported(source, folder)
        types = {each.name: each.tensor_type for each in gguf.GGUFReader(written(export)).tensors}
        found = fp16_range.check_range(export.model, export.tokenizer, types)
        wide = [name for name, kind in types.items() if not kind and "norm" not in name]
        return judge(found, BUDGETS["fp16"]), wide

    check, wide = verdict(tmp_path / "mended")
    assert (check.status, wide) == ("passed", ["blk.1.ffn_down.weight"])
    monkeypatch.setattr(writer, "overflowing", lambda *_: set())
    check, wide = verdict(tmp_path / "plain")
    assert (check.status, wide) == ("failed", [])
    assert "layers.1.mlp.down_proj.weight reaches" in check.detail


@pytest.mark.parametrize(
    ("name", "kwargs", "flags"),
    [
        ("Qwen-Qwen3-0.6B", {}, []),
        ("Qwen-Qwen3-0.6B", {"enable_thinking": False}, ["--reasoning", "off"]),
        ("google-gemma-4-31B-it", {}, ["--reasoning", "off"]),
        ("LFM2.5-8B-A1B", {}, ["--no-reasoning-preserve"]),
    ],
)
def test_the_cards_flags_are_those_that_give_the_trainings_prompts(tmp_path, name, kwargs, flags):
    template = released(name)
    bos = "<bos>" if "bos_token" in template else None
    source = models.save(models.tiny_model("llama"), tmp_path / "tiny", template, bos)
    export = exported(source, tmp_path / "work", kwargs=kwargs)
    file, tokenizer = written(export), export.tokenizer
    requests = requests_for(tokenizer, [], context=0)
    runner, serving = GgufRunner(file, 128), serving_of(tokenizer)
    assert serving.flags[: len(flags)] == flags

    def status(told):
        return llama_server.check_llama_server(file, runner, tokenizer, told, requests)[0][0].status

    assert status(serving) == "passed"
    assert not flags or status(Serving()) == "failed"
    assert edgeproof.load(file).encode("a") == tokenizer.chat([user("a")])
    (tmp_path / "tiny-Q8_0.gguf").touch()
    write_card(tmp_path, artifacts.manifest("gguf-q8", serving=serving))
    command = shlex.join(["llama-server", "-m", "tiny-Q8_0.gguf", "-c", "2048", *serving.flags])
    assert f"\n{command}\n" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {"temperature": 0, "repeat_penalty": 1}),
        ({"do_sample": True, "top_k": 20}, {"temperature": 1, "repeat_penalty": 1, "top_k": 20}),
        (
            {"temperature": 0.5, "repetition_penalty": 1.25, "top_p": None},
            {"temperature": 0.5, "repeat_penalty": 1.25},
        ),
    ],
)
def test_the_file_and_ollama_have_the_sources_sampling_and_card(tmp_path, stated, expected):
    source = models.save(models.tiny_model("llama"), tmp_path / "tiny")
    edit(source / "generation_config.json", **stated)
    card = "---\nlicense: mit\nbase_model: [acme/parent, /home/me/base]\nlanguage: 'no'\n---\n"
    (source / "README.md").write_text(card)
    file = written(exported(source, tmp_path / "work"))
    fields = gguf.GGUFReader(file).fields
    general = {key[8:]: each.contents() for key, each in fields.items() if key[:8] == "general."}
    assert general["sampling.temp"] == expected["temperature"]
    assert general["sampling.penalty_repeat"] == expected["repeat_penalty"]
    assert (general["license"], general["languages"], general["base_model.count"]) == (
        "mit",
        ["no"],
        1,
    )
    assert general["base_model.0.repo_url"].endswith("/acme/parent")
    parameters = {"stop": ["<eos>", "<end_of_turn>"], "num_ctx": 128} | expected
    assert json.loads(file.with_name("params").read_text()) == parameters
    lines = file.with_name("Modelfile").read_text().splitlines()
    assert lines[0] == f"FROM ./{file.name}"
    written_lines = [line.split(" ", 2)[1:] for line in lines if line.startswith("PARAMETER")]
    assert {k: json.loads(v) for k, v in written_lines} == parameters | {"stop": "<end_of_turn>"}
