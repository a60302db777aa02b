"""Modelfiles in Ollama itself, on loopback, made from the templates of released models."""

import json
import re
import shutil
import subprocess
from contextlib import suppress

import pytest

from edgeproof.checkpoint.files import write_json
from edgeproof.checkpoint.template import with_defaults
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.gguf.loopback import environment
from edgeproof.formats.gguf.ollama.checks import MODEL, Ollama, ollama_with, prompt_fault
from edgeproof.formats.gguf.ollama.modelfile import write_modelfile
from edgeproof.formats.gguf.requests import Request, requests_for
from edgeproof.formats.gguf.serving import serving_of
from edgeproof.records.evidence import Serving
from tests.formats.gguf.files import CONTEXT, exported, released, written
from tests.models import TEMPLATE, save_tokenizer

# Each would end the Modelfile's string, be run by Go or be dropped, if written as it stands.
AWKWARD = TEMPLATE.replace(
    "{{ bos_token }}",
    "{{ bos_token }}{% if messages[0].role != 'system' %}"
    '{{ \'Say """ {{ .Prompt }} é\u00a0\u200d\U0001f600 \\\\x41 "\\nFROM x"\' }}{% endif %}',
)
SYSTEM_LAST = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} / {% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def tool(name, properties, required, **more):
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": f"Use <{name}> & see.", "parameters": parameters}
    return {"type": "function", "function": function | more}


USUAL = tool(
    "move",
    {
        "to": {"type": "string", "description": 'A "place", as {x: 1}\\ or é\u2028.'},
        "by": {"type": "array", "items": {"type": "integer"}},
        "mode": {"type": "string", "description": "How.", "enum": ["on foot", "by bus"]},
    },
    ["to", "by"],
)
UNUSUAL = tool(
    "light",
    {
        "room": {"type": "string", "enum": ["hall", "attic"], "description": "A secret room."},
        "level": {"description": "How bright.", "type": "number", "default": 0.5},
        "for": {"type": "object", "properties": {"s": {"type": "integer", "minimum": 0}}},
    },
    [],
    **{"return": {"type": "boolean"}},
)


def called(*calls, **more):
    numbered = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": n, "arguments": given}}
        for at, (n, given) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "name": n, "tool_call_id": f"call0000{at}", "content": "Done, 1 < 2."}
        for at, (n, _) in enumerate(calls)
    ]
    return [assistant("") | {"tool_calls": numbered} | more, *results]


MOVE = ("move", {"to": "Tromsø <3", "by": [1, 2], "mode": "on foot"})
LIGHT = ("light", {"room": "hall", "level": 0.25, "for": {"s": 3}})
SYSTEM = {"role": "system", "content": " Be brief.\n"}
WITH_TOOLS = {
    "two calls": [user("Go."), *called(MOVE, LIGHT)],
    "a thought and a call": [SYSTEM, user("Go."), *called(LIGHT, reasoning_content="So.\n")],
    "a later turn": [user("Go."), *called(MOVE), assistant("There."), user("Now?"), *called(LIGHT)],
}
PLAIN = {
    "thoughts in an answer": [user("a"), assistant("<think>\nHm.\n</think>\n\nb"), user("c")],
    "spaces at the ends": [SYSTEM, user("\u3000a \u00a0"), assistant(" b\n"), user("\tc d\n")],
}


@pytest.fixture(scope="module")
def serve(tiny, tmp_path_factory):
    """Gives Ollama the Modelfile of a template. Prompts need no weights that know it."""
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not installed")
    root = tmp_path_factory.mktemp("ollama")
    file = written(exported(tiny("llama"), root / "work"))
    with ollama_with(file, "", Serving()) as first:
        settings = environment(root) | {"OLLAMA_HOST": first.server.client.base_url.netloc.decode()}

        def served(template, folder, known=()):
            source = source_with(template, folder)
            (folder / file.name).symlink_to(file)
            write_modelfile(source, folder / file.name, CONTEXT, list(known))
            command = ["ollama", "create", MODEL, "-f", folder / "Modelfile"]
            done = subprocess.run(command, env=settings, cwd=folder, capture_output=True)
            assert not done.returncode, done.stderr[-300:]
            return Ollama(first.server, serving_of(source)), source

        yield served


def source_with(template, folder):
    save_tokenizer(folder, template)
    write_json(folder / "config.json", {"model_type": "llama"})
    write_json(folder / "generation_config.json", {})
    if "bos_token" not in template:
        save_tokenizer(folder, "{{ bos_token }}" + template)  # The tiny file asks for one.
    return Tokenizer(folder)


def accepted(source, chats, tools=None):
    for label, messages in chats.items():
        with suppress(InputError):
            source.render(messages, True, tools)
            yield Request(label, messages, tools)


UNTHINKING = with_defaults({"": released("Qwen-Qwen3-0.6B")}, {"enable_thinking": False})[""]


@pytest.mark.parametrize(
    ("template", "has_tools"),
    [
        pytest.param(AWKWARD, False, id="awkward text"),
        pytest.param(SYSTEM_LAST, False, id="system in the last turn"),
        pytest.param(UNTHINKING, True, id="Qwen3, not thinking"),
        *(
            pytest.param(released(name), has_tools, id=name)
            for name, has_tools in {
                "ibm-granite-granite-4.0": True,
                "Qwen-Qwen3-0.6B": True,
                "Qwen-Qwen2.5-7B-Instruct": True,
                "meta-llama-Llama-3.2-3B-Instruct": True,
                "mistralai-Ministral-3-14B-Reasoning-2512": True,
                "Qwen3.5-4B": False,
                "LFM2.5-8B-A1B": False,
                "google-gemma-2-2b-it": False,
                "microsoft-Phi-3.5-mini-instruct": False,
            }.items()
        ),
    ],
)
def test_ollama_makes_the_trainings_prompts(serve, tmp_path, template, has_tools):
    ollama, source = serve(template, tmp_path, [USUAL, UNUSUAL])
    assert (".Tools" in (tmp_path / "Modelfile").read_text()) == has_tools
    requests = requests_for(source, [], CONTEXT) + list(accepted(source, PLAIN))
    requests += accepted(source, WITH_TOOLS, [USUAL, UNUSUAL])
    requests = [each for each in requests if has_tools or not each.tools]
    assert sum(bool(each.tools) for each in requests) >= 5 * has_tools
    assert not any(prompt_fault(ollama, source, [each]) for each in requests)


def test_a_known_tool_is_spelt_from_the_request_and_a_changed_one_keeps_its_parameters(
    serve, tmp_path
):
    ollama, source = serve(released("ibm-granite-granite-4.0"), tmp_path, [UNUSUAL])
    assert not re.search("secret|attic|bright", (tmp_path / "Modelfile").read_text())
    reworded = json.loads(json.dumps(UNUSUAL).replace("secret", "known").replace("attic", "loft"))
    assert not prompt_fault(ollama, source, [Request("", [user("a")], [reworded])])
    reworded["function"]["parameters"]["properties"]["colour"] = {"type": "string"}
    assert '"colour": {"type": "string"}' in ollama.prompt(Request("", [user("a")], [reworded]))


def test_thinking_can_be_turned_off_and_roles_that_the_template_rejects_are(serve, tmp_path):
    ollama, _ = serve(released("Qwen-Qwen3-0.6B"), tmp_path)
    question = Request("", [user("a")])
    assert ollama.prompt(question).endswith("assistant\n")
    ollama.think = {"think": False}
    assert ollama.prompt(question).endswith("assistant\n<think>\n\n</think>\n\n")
    (tmp_path / "gemma").mkdir()
    ollama, _ = serve(released("google-gemma-2-2b-it"), tmp_path / "gemma")
    with pytest.raises(RunnerError, match="does not take these roles"):
        ollama.prompt(Request("", [assistant("a"), user("b")]))


@pytest.mark.parametrize(
    "change", ["{{ loop.index }}", "{{ m.content | upper }}", "{{ strftime_now('%H:%M') }}"]
)
def test_a_template_that_go_cannot_restate_gets_no_modelfile(tmp_path, change):
    source = source_with(TEMPLATE.replace("{{ m.role }}", change), tmp_path)
    write_modelfile(source, tmp_path / "tiny-F16.gguf", CONTEXT, [])
    assert not {"Modelfile", "template", "params"} & {path.name for path in tmp_path.iterdir()}
