"""What the engine is told of a model's text: its start and stops, its template and its parsers."""

import json
from contextlib import suppress
from importlib.resources import files
from typing import Any

from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.replies import THOUGHT_MARKS, ReplyParser
from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.checks.example import takes_tools
from edgeproof.checks.token_ids import CHATS
from edgeproof.errors import InputError
from edgeproof.formats.litertlm.container import Section
from edgeproof.formats.litertlm.writing.minijinja import literal, translate
from edgeproof.formats.sampling import sampling_of

GENERIC = "generic_model"
PARSERS = {"Hermes": "qwen3", "Gemma 4": "gemma4", "LFM2": "lfm2"}
PARSERS |= {"FunctionGemma": "function_gemma"}
"""The `llm_model_type` that reads each syntax of tool calls, whatever the model's architecture."""
DEFAULT_TOP_K = 50
"""That of transformers."""
LINES = "{{ messages | map(attribute='content') | join('\\n') }}"
"""For a model that has no template."""


def tokenizer_section(source: Tokenizer) -> Section:
    """Without the padding and truncation that a trainer may have saved, which the engine obeys."""
    settings = read_json(source.path) | {"padding": None, "truncation": None}
    text = json.dumps(settings, ensure_ascii=False, separators=(",", ":"))
    return Section.of_tokenizer(text.encode())


def llm_metadata(source: Tokenizer, context: int, can_go_back: bool) -> Any:
    """An `LlmMetadata`."""
    start = start_of_chat(source)
    parser = parser_for(source)
    marks = thought_marks(source)
    metadata = LlmMetadata(
        max_num_tokens=context,
        jinja_prompt_template=engine_template(source, start),
        supports_function_calling=parser != GENERIC,
        supports_thinking=bool(marks),
    )
    if start:
        metadata.start_token.token_ids.ids.extend(start)
    for token in source.stop_ids:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    getattr(metadata.llm_model_type, parser).SetInParent()
    if parser == PARSERS["FunctionGemma"]:
        metadata.llm_model_type.function_gemma.use_template_for_fc_format = True
    if marks and can_go_back:  # The engine takes a channel's text out of the cache.
        opening, closing = marks
        metadata.channels.add(
            channel_name="thought", start=opening, end=closing, is_reasoning_channel=True
        )
    sampling = sampling_of(source)
    if sampling["temperature"]:  # With no settings, the engine is greedy.
        sampler = metadata.sampler_params
        sampler.type = sampler.TOP_P
        sampler.temperature = sampling["temperature"]
        sampler.k = int(sampling.get("top_k") or DEFAULT_TOP_K)
        sampler.p = sampling.get("top_p", 1.0)
    return metadata


def start_of_chat(source: Tokenizer) -> list[int]:
    """BOS, or nothing. Where a template leaves it out, chats had none in training."""
    return source.prefix if source.chat([user("a")])[:1] == source.prefix else []


def thought_marks(source: Tokenizer) -> tuple[str, str] | None:
    return next((marks for marks in THOUGHT_MARKS if marks[1] in (source.template or "")), None)


def parser_for(source: Tokenizer) -> str:
    if takes_tools(source):
        with suppress(InputError):
            messages, _, tools = CHATS["a tool call"]
            calling = source.render(messages[:2], False, tools)
            reply = ReplyParser(source).parse(calling.rpartition(messages[0]["content"])[2])
            return PARSERS.get(reply.syntax or "", GENERIC) if reply.calls else GENERIC
    return GENERIC


def engine_template(source: Tokenizer, start: list[int]) -> str:
    """The source's template as a macro, inside ours, which gives it messages as training did."""
    body = translate(source.template or LINES)
    if "tool_use" in source.templates:
        for_tools = translate(source.templates["tool_use"])
        body = f"{{% if tools -%}}\n{for_tools}\n{{% else -%}}\n{body}\n{{% endif -%}}"
    variables = source.special | {
        "start_token": source.decode(start, special=True),
        "stop_tokens": [source.decode([token], special=True) for token in source.stop_ids],
    }
    lines = [
        _shipped("python.jinja"),
        *(
            f"{{% set {name} = {literal(value)} -%}}"
            for name, value in variables.items()
            if name.isidentifier()
        ),
        "{% set tools = tools or none -%}",
        "{% macro trained(messages, add_generation_prompt) -%}",
        body,
        "{% endmacro -%}",
        _shipped("conversation.jinja"),
    ]
    return "\n".join(lines)


def _shipped(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
