"""Templates in the engine, and each way in which a file gives other ids than training did."""

import pytest
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import Channel

from edgeproof.checkpoint.tokenizer import Tokenizer, render, user
from edgeproof.checks.token_ids import CHATS
from edgeproof.errors import InputError
from edgeproof.formats.litertlm import format as target
from edgeproof.formats.litertlm.checking import prompts
from edgeproof.formats.litertlm.checking.prompts import (
    CALLS,
    IDS,
    TEMPLATE,
    THOUGHTS,
    TURNS,
    PromptChecks,
)
from edgeproof.formats.litertlm.running.parrot import Parrot, conversation_in
from edgeproof.formats.litertlm.writing.metadata import (
    engine_template,
    llm_metadata,
    tokenizer_section,
)
from tests import models
from tests.formats.gguf.files import released as from_llama_cpp
from tests.formats.litertlm.files import exported, failures
from tests.formats.litertlm.templates import released, with_template
from tests.vocabularies import edit, shift_ids

VOCABULARY = 512
TEMPLATES = {
    "Gemma 3": (released("gemma3"), "generic_model", {TURNS}),
    "Gemma 4": (released("gemma4"), "gemma4", {TURNS, THOUGHTS, CALLS}),
    "Gemma 4 31B": (from_llama_cpp("google-gemma-4-31B-it"), "gemma4", {TURNS, THOUGHTS, CALLS}),
    "Qwen3": (released("qwen3"), "qwen3", {TURNS, THOUGHTS, CALLS}),
    "Qwen3.5": (released("qwen3_5_think"), "generic_model", {TURNS, THOUGHTS}),
    "LFM2.5": (released("lfm2_2_5"), "lfm2", {TURNS, THOUGHTS, CALLS}),
    "LFM2.5, later": (released("lfm2_2_5_v4"), "lfm2", {TURNS, THOUGHTS, CALLS}),
    "Granite 4": (from_llama_cpp("ibm-granite-granite-4.0"), "qwen3", {TURNS, CALLS}),
    "Llama 3.2": (released("llama3_2"), "generic_model", {TURNS}),
}
RECURRENT = ("Qwen3.5", "LFM2.5", "LFM2.5, later")


def checked(source, metadata, tokenizer=None):
    return PromptChecks(source, metadata, tokenizer or tokenizer_section(source)).run()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_released_template_gives_trainings_ids_in_every_turn(tmp_path, name):
    template, parser, played = TEMPLATES[name]
    source = with_template(template, tmp_path)
    metadata = llm_metadata(source, 2048, can_go_back=name not in RECURRENT)
    evidence = checked(source, metadata)
    assert not failures(evidence.measurements)
    passed = {each.name for each in evidence.measurements if each.status == "passed"}
    assert passed == {IDS, TEMPLATE, *played}
    assert metadata.llm_model_type.WhichOneof("model_type") == parser
    assert (prompts.NO_CHANNEL in evidence.warnings) == (name in RECURRENT)
    assert (prompts.NO_PARSER in evidence.warnings) == (name in ("Qwen3.5", "Llama 3.2"))


def test_an_empty_thought_that_stays_in_the_cache_is_stated(tmp_path):
    source = with_template("{% set enable_thinking = false %}" + released("qwen3"), tmp_path)
    found = {
        each.name: each for each in checked(source, llm_metadata(source, 64, True)).measurements
    }
    assert (found[TURNS].status, found[TURNS].detail) == ("passed", prompts.KEPT)


def as_released(name):
    return lambda metadata: setattr(metadata, "jinja_prompt_template", released(name))


def replacing(old, new):
    def change(metadata):
        assert old in metadata.jinja_prompt_template
        metadata.jinja_prompt_template = metadata.jinja_prompt_template.replace(old, new)

    return change


def with_other_marks(metadata):
    metadata.channels[0].CopyFrom(Channel(channel_name="thought", start="<think>", end="</end>"))


UNWRAPPED = replacing('add_generation_prompt or last.role != "assistant"', "true")
FAULTS = {
    "content comes as parts": (
        "qwen3",
        as_released("qwen3"),
        TEMPLATE,
        "with a question, it gives",
    ),
    "there is no get": ("gemma4", as_released("gemma4"), TEMPLATE, "no method named get"),
    "bos_token is empty": (
        "gemma3",
        lambda metadata: metadata.ClearField("start_token"),
        TEMPLATE,
        "for ['<bos>'",
    ),
    "the engine adds BOS too": (
        "gemma3",
        replacing('start_token = "<bos>"', 'start_token = ""'),
        TEMPLATE,
        "it gives ['<bos>'",
    ),
    "the line's end after a stop is lost": ("gemma3", UNWRAPPED, TURNS, "in turn 2"),
    "a turn does not extend the last": ("qwen3", UNWRAPPED, TURNS, "does not start with the prev"),
    "it does not stop": (
        "gemma3",
        lambda metadata: metadata.stop_tokens.pop(),
        TURNS,
        "it reads the answer as {'text': 'The Nile.<end_of_turn>",
    ),
    "it has no parser": (
        "qwen3",
        lambda metadata: metadata.llm_model_type.generic_model.SetInParent(),
        CALLS,
        "'calls': []",
    ),
    "it has another family's parser": (
        "lfm2_2_5",
        lambda metadata: metadata.llm_model_type.qwen3.SetInParent(),
        CALLS,
        "'calls': []",
    ),
    "a thought never ends": ("qwen3", with_other_marks, THOUGHTS, "{'text': ''"),
    "thinking cannot be turned off": (
        "qwen3",
        replacing("{% set tools =", "{% set enable_thinking = true -%}{% set tools ="),
        TEMPLATE,
        "when enable_thinking is False",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_metadata_fails(tmp_path, fault):
    name, change, check, detail = FAULTS[fault]
    source = with_template(released(name), tmp_path)
    metadata = llm_metadata(source, 2048, True)
    change(metadata)
    assert detail in failures(checked(source, metadata).measurements)[check]


def test_another_tokenizer_fails(tmp_path):
    source = with_template(models.TEMPLATE, tmp_path / "source")
    with_template(models.TEMPLATE, tmp_path / "other")
    shift_ids(tmp_path / "other")
    other = tokenizer_section(Tokenizer(tmp_path / "other"))
    found = checked(source, llm_metadata(source, 2048, True), other)
    assert "it differs on" in failures(found.measurements)[IDS]


def test_a_trainers_truncation_is_left_out(tmp_path):
    with_template(models.TEMPLATE, tmp_path)
    limit = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit(tmp_path / "tokenizer.json", truncation=limit)
    source = Tokenizer(tmp_path)
    assert not failures(checked(source, llm_metadata(source, 2048, True)).measurements)


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    source = with_template(released("gemma4"), tmp_path_factory.mktemp("parrot"))
    return source, Parrot(llm_metadata(source, 2048, True), tokenizer_section(source), VOCABULARY)


@pytest.mark.parametrize(
    "snippet",
    [
        "{{ none }} {{ true }} {{ [1, 'a', none, {'b': \"it's\", 'c': 1.5}] }} {{ 'a' ~ false }}",
        "{{ m.get('role') }} {{ m.get('x') }} {{ m.get('x', 3) }} {{ m.keys() | list | sort }}",
        "{{ m.x is none }} {{ none is none }} {{ m is sequence }} {{ none is iterable }}",
        "{{ m.x | length }} {{ tools[0].values() | list | first }} {{ m.x | items | list }}",
        "{{ ' a,b '.strip().split(',')[-1].upper() }} {{ 'xax'.lstrip('x') }} {{ '-'.join('ab') }}",
        "{{ 'ab'.startswith(('x', 'a')) }} {{ 'ab'.endswith('a') }} {{ 'aba'.count('a') }}",
        "{{ 'a.split(b)' }} {{ \"x.items()\" }} {{ '}} %} é \\\\' }} {{ 'abc'[::-1] }}",
        "{{ tools | tojson(indent=2) }} {{ m | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}"
        "{% endif %}{% for k in 'abc' %}{{ k }}{% if i %}{% break %}{% endif %}{% endfor %}"
        "{{ i }}{% endfor %}",
        "{% set n = namespace() %}{% macro f(x=2) %}{% set n.a = x %}{% endmacro %}{{ f() ~ n.a }}",
        "  {% if 1 < 2 < 3 %}\n  a\n  {%- endif %}\n{# b #}\n {% generation %}c{% endgeneration %}",
        "{% set t | upper %}a{{ eos_token }}{% endset %}{{ t }} {{ dict(m, **{'b': 1}).b }}",
        "{% for a, b in {'z': 1, 'y': 0}.items() if b %}{{ a ~ loop.last }}{% else %}-{% endfor %}",
    ],
)
def test_the_engine_computes_what_pythons_jinja_does(parrot, snippet):
    source, engine = parrot
    template = "{% set m = messages[0] %}" + snippet
    tools = CHATS["tools"].tools
    other = Tokenizer(source.path.parent)
    other.template = template
    actual = engine.render([user("a")], tools, chat_template=engine_template(other, []))
    assert actual == render(template, [user("a")], True, tools, source.special)


def test_results_of_several_calls_keep_their_tools_names(parrot):
    """The engine's calls have no ids, and Gemma 4 finds a result's tool by its id."""
    source, engine = parrot
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"type": "tool_response", "name": name, "response": {"n": 1}} for name in "ab"]
    history = [user("Go."), {"role": "model", "tool_calls": calls}]
    with conversation_in(engine.engine, history, None) as conversation:
        actual = conversation.render_message_to_string({"role": "tool", "content": results})
    trained = [
        user("Go."),
        {"role": "assistant", "tool_calls": [c | {"id": c["function"]["name"]} for c in calls]},
        *({"role": "tool", "tool_call_id": name, "content": '{"n": 1}'} for name in "ab"),
    ]
    assert "<bos>" + actual == source.render(trained)


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ 'a'.zfill(3) }}" + models.TEMPLATE, "no method named zfill"),
        ("{% filter upper %}a{% endfilter %}" + models.TEMPLATE, "Line 1 .* has a FilterBlock"),
        (models.TEMPLATE.replace("}}{% for", "}}{{ messages | length }}{% for"), None),
    ],
)
def test_a_template_that_the_engine_cannot_follow_is_refused_at_once(tmp_path, template, said):
    source = models.save(models.tiny_model("llama"), tmp_path / "tiny", template)
    export = exported(source, tmp_path / "work")
    if said:
        with pytest.raises(InputError, match=said):
            target.accept(export)
    else:  # Its start changes with every turn, and the engine keeps the first.
        target.accept(export)
