"""Text to tokens and back, from a folder's `tokenizer.json` exactly as it is written."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from edgeproof.checkpoint.files import TEMPLATES, read_json, write_json
from edgeproof.errors import InputError

SETTINGS = "tokenizer_config.json"
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def as_ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


class Tokenizer:
    only_template_adds_bos = False
    """As in Gemma 4's instruction models, whose tokenizer leaves plain text without it."""

    def __init__(self, folder: Path) -> None:
        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        self.path = folder / "tokenizer.json"
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(self.path))
        except Exception as error:  # tokenizers raises nothing more specific.
            raise InputError(f"tokenizer.json cannot be read: {error}") from None
        # A trainer saves its own truncation and padding into the file.
        self.backend.no_truncation()
        self.backend.no_padding()
        settings = optional("special_tokens_map.json") | optional(SETTINGS)
        self.special: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.templates = _templates(folder, optional("chat_template.json") | settings)
        self.template = self.templates.get("default")
        self.bos_id = self._id_of("bos_token")
        added = self.backend.encode("a").ids[:1]
        if added != self.encode("a")[:1]:
            self.bos_id = added[0]
        wants_bos = added == [self.bos_id] or settings.get("add_bos_token")
        self.prefix: list[int] = as_ids(self.bos_id) if wants_bos else []
        """What the model needs at the start of any text: BOS, or nothing."""
        if not self.prefix and self._template_writes_bos():
            self.prefix = as_ids(self.bos_id)
            self.only_template_adds_bos = True
        config = optional("config.json")
        declared = (config, config.get("text_config") or {}, optional("generation_config.json"))
        stops = [token for each in declared for token in as_ids(each.get("eos_token_id"))]
        stops += as_ids(self._id_of("eos_token")) + self._end_of_turn()
        self.stop_ids: list[int] = list(dict.fromkeys(stops))

    def encode(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=not special))

    def plain(self, text: str) -> list[int]:
        """The ids that an app's tokenizer gives plain text. `opening` has those that it needs."""
        if self.only_template_adds_bos:
            return self.encode(text)
        return self.prefix + self.encode(text)

    def opening(self, text: str) -> list[int]:
        """Plain text or a rendered chat, which may have written its BOS already."""
        tokens = self.encode(text)
        return tokens if tokens[: len(self.prefix)] == self.prefix else self.prefix + tokens

    def ending(self, tokens: list[int], limit: int) -> list[int]:
        """BOS and the last of a chat, `limit` tokens at most: a long system prompt gives way."""
        if len(tokens) <= limit:
            return tokens
        return self.prefix + tokens[len(self.prefix) - limit :]

    def render(self, messages: Sequence[Message], answer: bool = True, tools: Tools = None) -> str:
        """A conversation as text, special tokens included. Without a template, a line each."""
        template = (tools is not None and self.templates.get("tool_use")) or self.template
        flat = [message | {"content": _text_of(message.get("content"))} for message in messages]
        if not template:
            return self._lines(flat)
        if flat == list(messages):
            return render(template, flat, answer, tools, self.special)
        # Null content and lists of parts go as they are to a template that knows them.
        # Any other raises, or prints them as Python does.
        texts = []
        for form in (messages, flat):
            with suppress(InputError):
                texts.append(render(template, form, answer, tools, self.special))
        if not texts:
            return render(template, messages, answer, tools, self.special)
        return min(texts, key=lambda text: text.count("None") + text.count("'type':"))

    def chat(
        self, messages: Sequence[Message], answer: bool = True, tools: Tools = None
    ) -> list[int]:
        return self.encode(self.render(messages, answer, tools))

    def _lines(self, messages: Sequence[Message]) -> str:
        text = "\n".join(
            each["content"] + (json.dumps(each["tool_calls"]) if each.get("tool_calls") else "")
            for each in messages
        )
        bos = self.decode(self.prefix, special=True)
        # Some tokenizers put a space before the first word only if no token precedes it.
        spaced = f"{bos} {text}"
        return spaced if bos and self.encode(spaced) == self.plain(text) else bos + text

    def _id_of(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special[role]) if role in self.special else None

    def _template_writes_bos(self) -> bool:
        """Once, at the start. SmolLM2's `bos_token` is the mark that opens each of its turns."""
        if not self.template:
            return False
        tokens = self.chat([user("Question"), assistant("Answer")], answer=False)
        also_ends_turns = self.bos_id == self._id_of("eos_token")
        return tokens[:1] == [self.bos_id] and (also_ends_turns or self.bos_id not in tokens[1:])

    def _end_of_turn(self) -> list[int]:
        """The added token with which the template closes the assistant's message."""
        if not self.template:
            return []
        text = self.render([user("Question"), assistant("Answer")], answer=False)
        added = self.backend.get_added_tokens_decoder()
        closing = self.encode(text.rpartition("Answer")[2])
        return [token for token in closing if token in added and added[token].content.strip()][:1]


def render(
    template: str, messages: Sequence[Message], answer: bool, tools: Tools, special: dict[str, Any]
) -> str:
    try:
        texts, _ = render_jinja_template(
            [list(messages)], tools, chat_template=template, add_generation_prompt=answer, **special
        )
    except Exception as error:  # A template's expressions raise what Python's do.
        raise InputError(f"The chat template rejected a conversation: {error}") from None
    return str(texts[0])


def named(templates: Any) -> dict[str, str]:
    """Any spelling of the `chat_template` setting, by name."""
    if isinstance(templates, list) and all(isinstance(each, dict) for each in templates):
        templates = {each.get("name"): each.get("template") for each in templates}
    elif not isinstance(templates, dict):
        templates = {"default": templates} if templates else {}
    if not all(isinstance(text, str) for pair in templates.items() for text in pair):
        raise InputError(f"{SETTINGS}: chat_template must be text, or a list of named templates.")
    return dict(templates)


def write_settings(folder: Path, settings: dict[str, Any], templates: dict[str, str]) -> None:
    """Transformers.js and React Native read templates from tokenizer_config.json alone."""
    settings = {key: value for key, value in settings.items() if key != "chat_template"}
    if set(templates) == {"default"}:
        settings["chat_template"] = templates["default"]
        (folder / "chat_template.jinja").write_bytes(templates["default"].encode())
    elif templates:  # A chat_template.jinja would hide the others from transformers.
        settings["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
    write_json(folder / SETTINGS, settings)


def _templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob(f"{TEMPLATES}/*.jinja"))}
    saved = {name: p.read_text(encoding="utf-8-sig") for name, p in paths.items() if p.exists()}
    return saved or named(settings.get("chat_template"))


def _text_of(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content)
