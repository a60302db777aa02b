"""Text to tokens and back, from a folder's `tokenizer.json` exactly as it is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from edgeproof.checkpoint.files import read_json
from edgeproof.errors import InputError

Message = dict[str, str]


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def as_ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


class Tokenizer:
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
        settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
        self.special: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.template = _chat_template(folder, optional("chat_template.json") | settings)
        self.bos_id = self._id_of("bos_token")
        added = self.backend.encode("a").ids[:1]
        if added != self.encode("a")[:1]:
            self.bos_id = added[0]
        wants_bos = added == [self.bos_id] or settings.get("add_bos_token")
        self.prefix: list[int] = as_ids(self.bos_id) if wants_bos else []
        """What plain text starts with: BOS where the model needs it."""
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
        return self.prefix + self.encode(text)

    def render(self, messages: Sequence[Message], answer: bool = True) -> str:
        """A conversation as text, special tokens included. Without a template, a line each."""
        if not self.template:
            bos = self.decode(self.prefix, special=True)
            return bos + "\n".join(message["content"] for message in messages)
        try:
            texts, _ = render_jinja_template(
                [list(messages)],
                chat_template=self.template,
                add_generation_prompt=answer,
                **self.special,
            )
        except TemplateError as error:
            raise InputError(f"The chat template rejected a conversation: {error}") from None
        return str(texts[0])

    def chat(self, messages: Sequence[Message], answer: bool = True) -> list[int]:
        return self.encode(self.render(messages, answer))

    def _id_of(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special[role]) if role in self.special else None

    def _end_of_turn(self) -> list[int]:
        """The added token with which the template closes the assistant's message."""
        if not self.template:
            return []
        text = self.render([user("Question"), assistant("Answer")], answer=False)
        added = self.backend.get_added_tokens_decoder()
        closing = self.encode(text.rpartition("Answer")[2])
        return [token for token in closing if token in added and added[token].content.strip()][:1]


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}.get("default")
    return template
