"""The Modelfile in Ollama itself, where that is installed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from edgeproof.checkpoint.tokenizer import Message, Tokenizer
from edgeproof.checks.prompts import chat_fault
from edgeproof.errors import RunnerError
from edgeproof.formats.gguf.llama_server import FOLLOWED_TOKENS, LOGIT_GAP, Served
from edgeproof.formats.gguf.loopback import HOST, Server, environment, free_port, running
from edgeproof.formats.gguf.ollama.tools import as_ollama_passes
from edgeproof.formats.gguf.requests import Request, by_label
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.traits import find_ollama
from edgeproof.process.subprocesses import run
from edgeproof.records.evidence import Measurement, Serving, confirm, not_applicable, not_run

PROMPTS = "Ollama makes the prompts of training"
TOKENS = "Ollama writes what the checked runtime does"
ANSWERS = "Ollama stops, and returns calls as tool_calls"
MODEL = "checked"
SOURCES = re.compile(r"^[ \t]*(FROM|ADAPTER|DRAFT)\b.*\n", re.IGNORECASE | re.MULTILINE)
"""The lines that could make Ollama fetch or read something else than the file."""
TOO_OLD = re.compile("unknown model architecture|unable to load model|error loading model")


class Ollama:
    def __init__(self, server: Server, serving: Serving) -> None:
        self.server = server
        self.stop_strings = serving.stop_strings
        self.think = {} if serving.thinking is None else {"think": serving.thinking}

    def post(self, path: str, body: dict[str, Any], new_tokens: int) -> dict[str, Any]:
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": new_tokens}
        options |= {"num_thread": torch.get_num_threads(), "num_gpu": 0}
        return self.server.post(path, {"model": MODEL, "stream": False, "options": options} | body)

    def chat(self, request: Request, **more: Any) -> dict[str, Any]:
        messages = [_in_ollamas_words(each) for each in request.messages]
        body = {"messages": messages, "tools": request.tools, "truncate": False} | self.think
        return self.post("/api/chat", body | more, request.new_tokens)

    def prompt(self, request: Request) -> str:
        """The request's text, without the BOS that Ollama adds where the file asks for one."""
        return str(self.chat(request, _debug_render_only=True)["_debug_info"]["rendered_template"])


def _in_ollamas_words(message: Message) -> Message:
    names = {"reasoning_content": "thinking", "name": "tool_name"}
    return {names.get(key, key): value for key, value in message.items()}


@contextmanager
def ollama_with(file: Path, modelfile: str, serving: Serving) -> Iterator[Ollama]:
    """A server of its own, with an empty store, in which the Modelfile has been created."""
    program = find_ollama()
    port = free_port()
    with TemporaryDirectory() as name:
        home = Path(name)
        settings = environment(home) | {"OLLAMA_HOST": f"{HOST}:{port}", "OLLAMA_NO_CLOUD": "1"}
        (home / "model.gguf").symlink_to(file.absolute())
        text = "FROM ./model.gguf\n" + SOURCES.sub("", modelfile)
        (home / "Modelfile").write_text(text, encoding="utf-8")
        with running("Ollama", [program, "serve"], settings, port, "/api/version") as server:
            created = run([program, "create", MODEL], environment=settings, cwd=home)
            if created.status != 0:
                said = created.errors.rpartition("Error:")[2].strip()
                raise RunnerError(f"ollama create rejects the Modelfile: {said[-300:]}")
            yield Ollama(server, serving)


def check_ollama(
    file: Path,
    modelfile: str,
    runner: GgufRunner,
    source: Tokenizer,
    serving: Serving,
    requests: list[Request],
    served: list[Served],
) -> list[Measurement]:
    """The checks of prompts and answers in Ollama. `served` has llama-server's answers."""
    if not find_ollama():
        return [not_run("runtime", PROMPTS, "Ollama is not installed")]
    if not serving.ollama_tools:
        requests = [each for each in requests if not each.uses_tools]
        served = [each for each in served if not each.request.uses_tools]
    try:
        with ollama_with(file, modelfile, serving) as ollama:
            fault = prompt_fault(ollama, source, requests)
            if TOO_OLD.search(fault):
                raise RunnerError(fault)
            return [
                confirm("runtime", PROMPTS, not fault, fault),
                *_answers(ollama, runner, source, served),
            ]
    except RunnerError as error:
        if TOO_OLD.search(str(error)):
            return [not_run("runtime", PROMPTS, "this machine's Ollama cannot load the family")]
        return [confirm("runtime", PROMPTS, False, str(error))]


def _trained(source: Tokenizer, request: Request) -> list[int]:
    return source.chat(as_ollama_passes(request.messages, request.tools), True, request.tools)


def prompt_fault(ollama: Ollama, source: Tokenizer, requests: list[Request]) -> str:
    def actual(request: Request) -> list[int]:
        text = ollama.prompt(request)
        if not source.template:
            return source.opening(text)
        if _trained(source, request)[: len(source.prefix)] == source.prefix:
            text = source.decode(source.prefix, special=True) + text
        return source.encode(text)

    return chat_fault(by_label(requests), actual, partial(_trained, source), source.backend)


def _answers(
    ollama: Ollama, runner: GgufRunner, source: Tokenizer, served: list[Served]
) -> list[Measurement]:
    if not served:
        why = "no chat leaves room for an answer in the context"
        return [not_applicable("runtime", TOKENS, why)]
    token_fault = _token_fault(ollama, runner, source, served[0].request)
    answer_fault = next(filter(None, (_answer_fault(ollama, source, each) for each in served)), "")
    return [
        confirm("runtime", TOKENS, not token_fault, token_fault),
        confirm("runtime", ANSWERS, not answer_fault, answer_fault),
    ]


def _token_fault(ollama: Ollama, runner: GgufRunner, source: Tokenizer, request: Request) -> str:
    """The first token that the checked runtime would not have written, or "" if none.

    Ollama gives its tokens as text, so each is sought among the runtime's likeliest.
    """
    body = {"prompt": ollama.prompt(request), "raw": True, "logprobs": True}
    response = ollama.post("/api/generate", body, min(FOLLOWED_TOKENS, request.new_tokens))
    runner.reset()
    fed = _trained(source, request)
    for step in response.get("logprobs", ()):
        logits = runner.feed(fed)[-1]
        likely = (logits >= logits.max() - LOGIT_GAP).nonzero()[:, 0].tolist()
        likely.sort(key=lambda token: -logits[token])
        texts = {token: source.decode([token], special=True) for token in likely}
        if "\ufffd" in step["token"] + texts[likely[0]]:
            break  # It joins or drops the bytes of a character.
        # Some decoders drop the space before a text's first word.
        matching = [token for token in likely if texts[token] == step["token"]]
        matching += [token for token in likely if texts[token] == step["token"].removeprefix(" ")]
        if not matching:
            return f"it writes {step['token']!r} for {texts[likely[0]]!r}"
        fed = matching[:1]
    return ""


def _answer_fault(ollama: Ollama, source: Tokenizer, served: Served) -> str:
    request = served.request
    response = ollama.chat(request)
    message = response["message"]
    expected = len(_trained(source, request))
    ends = [source.decode([token], special=True) for token in source.stop_ids]
    if response.get("prompt_eval_count", expected) != expected:
        fault = f"it reads {response['prompt_eval_count']} tokens, and training had {expected}"
    elif any(end in message["content"] for end in [*filter(str.strip, ends), *ollama.stop_strings]):
        fault = "it writes on past the end of the turn"
    elif served.finished and served.reply.calls and _lost_call(response, served):
        fault = "it returns no tool_calls where llama-server does"
    else:
        return ""
    return f"with {request.label}, {fault}"


def _lost_call(response: dict[str, Any], served: Served) -> bool:
    """Whether Ollama returned a call as text, or not at all.

    An answer in words is the model's choice, which rounding can change. A raw call is not.
    """
    message = response["message"]
    if message.get("tool_calls") or response.get("done_reason") != "stop":
        return False
    return not message["content"].strip() or f'"{served.reply.calls[0].name}"' in message["content"]
