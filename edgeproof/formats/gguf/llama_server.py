"""The file in llama-server, started as its card says, and asked as apps ask it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from edgeproof.checkpoint.replies import Call, Reply, ReplyParser
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks.prompts import chat_fault
from edgeproof.checks.token_ids import contrast
from edgeproof.formats.gguf.loopback import HOST, Server, environment, free_port, running
from edgeproof.formats.gguf.requests import UNUSUAL_SPACES, Request, by_label
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.vocabulary import framing_tokens
from edgeproof.records.evidence import Measurement, Serving, confirm, not_applicable

PROMPTS = "llama-server makes the prompts of training"
TOKENS = "llama-server writes what the checked runtime does"
TEXT = "llama-server returns all of an answer's text"
STOPS = "llama-server stops at the end of the turn"
CALLS = "llama-server returns calls as tool_calls"
LOGIT_GAP = 2.0
"""How far under the best token's logit a greedy choice may be, when batches round differently."""
FOLLOWED_TOKENS = 24


@dataclass(frozen=True)
class Served:
    """A server's answer to a request."""

    request: Request
    prompt: list[int]
    tokens: list[int]
    text: str
    """Before it was parsed."""
    reply: Reply
    finished: bool


def check_llama_server(
    file: Path, runner: GgufRunner, source: Tokenizer, serving: Serving, requests: list[Request]
) -> tuple[list[Measurement], list[Served]]:
    with llama_server(file, runner.context, serving.flags) as server:
        fault = _prompt_fault(server, source, requests)
        served = [_ask(server, source, each) for each in requests if each.new_tokens]
    measurements = [confirm("runtime", PROMPTS, not fault, fault)]
    if not served:
        why = "no chat leaves room for an answer in the context"
        return [*measurements, not_applicable("runtime", TOKENS, why)], served
    measurements += [
        _first_fault(TOKENS, served, [_token_fault(each, runner, source) for each in served]),
        _first_fault(TEXT, served, [_hidden_text(each, source) for each in served]),
        _stops(served, source, serving),
        _calls(served, source),
    ]
    return measurements, served


@contextmanager
def llama_server(
    file: Path, context: int, flags: Sequence[object], slots: int = 1
) -> Iterator[Server]:
    port = free_port()
    command = [files("edgeproof_llama") / "llama-server", "--model", file, "--ctx-size", context]
    command += [*flags, "--host", HOST, "--port", port, "--offline"]
    command += ["--threads", torch.get_num_threads(), "--parallel", slots, "--cache-ram", 0]
    with (
        TemporaryDirectory() as home,
        running("llama-server", command, environment(Path(home)), port, "/health") as server,
    ):
        yield server


def _body(request: Request) -> dict[str, Any]:
    return {"messages": request.messages} | ({"tools": request.tools} if request.tools else {})


def _trained(source: Tokenizer, request: Request) -> list[int]:
    return source.chat(request.messages, True, request.tools)


def _prompt_fault(server: Server, source: Tokenizer, requests: list[Request]) -> str:
    def tokenized(text: str, add_special: bool) -> list[int]:
        body = {"content": text, "add_special": add_special}
        return list(server.post("/tokenize", body)["tokens"])

    def actual(request: Request) -> list[int]:
        text = request.messages[0]["content"]
        if source.template:
            text = server.post("/apply-template", _body(request))["prompt"]
        return tokenized(text, add_special=True)

    def trained(request: Request) -> list[int]:
        if request == UNUSUAL_SPACES:
            return tokenized(source.render(request.messages), add_special=False)
        return _trained(source, request)

    return chat_fault(by_label(requests), actual, trained, source.backend)


def _ask(server: Server, source: Tokenizer, request: Request) -> Served:
    greedy = {"temperature": 0, "repeat_penalty": 1, "max_tokens": request.new_tokens}
    settings = greedy | {"verbose": True, "return_tokens": True}
    if source.template:
        response = server.post("/v1/chat/completions", _body(request) | settings)
    else:
        prompt = {"prompt": request.messages[0]["content"]}
        response = server.post("/v1/completions", prompt | settings)
    choice = response["choices"][0]
    raw = response["__verbose"]
    message = choice.get("message") or {"content": choice["text"]}
    calls = (each["function"] for each in message.get("tool_calls", ()))
    return Served(
        request=request,
        prompt=_trained(source, request),
        tokens=raw["tokens"],
        text=raw["content"],
        reply=Reply(
            content=message.get("content") or "",
            thoughts=message.get("reasoning_content") or "",
            calls=tuple(Call(each["name"], _arguments(each["arguments"])) for each in calls),
        ),
        finished=choice["finish_reason"] != "length",
    )


def _arguments(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):  # An answer that was cut off has half a call.
        return {"unreadable": text}


def _first_fault(name: str, served: list[Served], faults: list[str]) -> Measurement:
    for each, fault in zip(served, faults, strict=True):
        if fault:
            return confirm("runtime", name, False, f"with {each.request.label}, {fault}")
    return confirm("runtime", name, True, "")


def _token_fault(served: Served, runner: GgufRunner, source: Tokenizer) -> str:
    """The first token that the checked runtime would not have written, or "" if none.

    With tools, the server's grammar may overrule the model from the start of a call on.
    """
    runner.reset()
    fed = served.prompt
    for token in served.tokens[: 1 if served.request.tools else FOLLOWED_TOKENS]:
        logits = runner.feed(fed)[-1]
        if not logits.max() - logits[token] <= LOGIT_GAP:
            return f"it writes {contrast([token], [int(logits.argmax())], source.backend)}"
        fed = [token]
    return ""


def _hidden_text(served: Served, source: Tokenizer) -> str:
    """What the server left out of the answer's text, or "" if nothing.

    A server leaves out control tokens, and a fine-tune may answer with added ones.
    """
    added = source.backend.get_added_tokens_decoder()
    for token in sorted(set(served.tokens) & added.keys() - framing_tokens(source)):
        if added[token].content not in served.text:
            return f"it hides {added[token].content}, which the file marks as a control token"
    reply = served.reply
    if (
        served.finished
        and served.text.strip()
        and not (reply.content or reply.thoughts or reply.calls)
    ):
        return "it returns an empty message" if _said(served, source).content else ""
    return ""


def _said(served: Served, source: Tokenizer) -> Reply:
    """What the model wrote, as transformers reads it."""
    tokens = [token for token in served.tokens if token not in source.stop_ids]
    prompt = source.decode(served.prompt, special=True)
    return ReplyParser(source).parse(source.decode(tokens, True), prompt, served.request.tools)


def _stops(served: list[Served], source: Tokenizer, serving: Serving) -> Measurement:
    closing = source.render([user("a"), assistant("Zq")], answer=False).rpartition("Zq")[2].strip()
    ends = [*serving.stop_strings, *([closing] if source.template and len(closing) > 3 else [])]

    def fault(each: Served) -> str:
        if set(each.tokens[:-1]) & set(source.stop_ids):
            return "it writes on past a stop token"
        return next((f"it writes on past {end}" for end in ends if end in each.text), "")

    faults = [fault(each) for each in served]
    if not any(faults) and not any(each.finished for each in served):
        return not_applicable("runtime", STOPS, "the model ended no answer")
    return _first_fault(STOPS, served, faults)


def _calls(served: list[Served], source: Tokenizer) -> Measurement:
    offered = [each for each in served if each.request.tools and each.finished]
    calling = [each for each in offered if _said(each, source).calls]
    if not calling:
        return not_applicable("runtime", CALLS, "the model called no tool")

    def fault(each: Served) -> str:
        written = _said(each, source).calls
        returned = each.reply.calls
        if len(written) != len(returned):
            return f"the model wrote {len(written)} call(s), and it returns {len(returned)}"
        return "" if written == returned else "it returns another call than the model wrote"

    return _first_fault(CALLS, calling, [fault(each) for each in calling])
