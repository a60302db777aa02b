"""A GGUF file in llama.cpp, through the functions of infra/llama/bridge.cpp. It needs no torch."""

import ctypes
import json
import os
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeproof.errors import RunnerError

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "open_model": (c_void_p, c_char_p, c_int, c_int, c_char_p),
    "close_model": (None, c_void_p),
    "vocabulary_size": (c_int, c_void_p),
    "token_text": (c_char_p, c_void_p, c_int),
    "token_attributes": (c_int, c_void_p, c_int),
    "is_stop": (c_bool, c_void_p, c_int),
    "metadata": (c_char_p, c_void_p, c_char_p),
    "tokenize": (c_bool, c_void_p, c_char_p, c_int, c_bool, c_void_p, c_int),
    "render_chat": (c_char_p, c_void_p, c_char_p, c_bool, c_bool),
    "feed": (c_bool, c_void_p, c_void_p, c_int, c_int, c_int, c_void_p),
    "forget_from": (c_bool, c_void_p, c_int),
    "has_state": (c_bool, c_void_p),
    "save_state": (c_size_t, c_void_p, c_void_p, c_size_t),
    "restore_state": (c_size_t, c_void_p, c_char_p, c_size_t),
}
"""The result's type, then the arguments'."""
CONTROL = 1 << 3


@cache
def bridge() -> ctypes.CDLL:
    library = ctypes.CDLL(str(files("edgeproof_llama") / "libbridge.so"))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library


def _failure(what: str, position: int = 0) -> RunnerError:
    cause = " ".join(bridge().last_error().decode(errors="replace").split())
    return RunnerError(f"llama.cpp {what}: {cause[-400:]}", position)


class Llama:
    def __init__(
        self, file: Path, context: int = 0, threads: int = 1, splitter: str | None = None
    ) -> None:
        """With no context, only the vocabulary and the templates are read."""
        chosen = splitter.encode() if splitter else None
        self._model = bridge().open_model(os.fsencode(file), context, threads, chosen)
        if not self._model:
            raise _failure(f"cannot load {file.name}")
        weakref.finalize(self, bridge().close_model, self._model)
        self.size: int = bridge().vocabulary_size(self._model)

    @cached_property
    def stop_ids(self) -> list[int]:
        is_stop = bridge().is_stop
        return [token for token in range(self.size) if is_stop(self._model, token)]

    def metadata(self, key: str) -> str | None:
        value: bytes | None = bridge().metadata(self._model, key.encode())
        return None if value is None else value.decode(errors="replace")

    @property
    def template(self) -> str | None:
        return self.metadata("tokenizer.chat_template")

    def text_of(self, token: int) -> str:
        return str(bridge().token_text(self._model, token).decode(errors="replace"))

    def is_control(self, token: int) -> bool:
        return bool(bridge().token_attributes(self._model, token) & CONTROL)

    def encode(self, text: str, framed: bool = False) -> list[int]:
        """The text's ids. With `framed`, they have the BOS and EOS that the file asks for."""
        data = text.encode()
        ids = np.empty(4 * len(data) + 8, np.int32)
        if not bridge().tokenize(self._model, data, len(data), framed, ids.ctypes.data, len(ids)):
            raise _failure("cannot tokenize a text")
        return list(ids[1 : 1 + ids[0]].tolist())

    def render(
        self, messages: Sequence[Any], answer: bool, tools: Any, thinking: bool = True
    ) -> str:
        """The chat's text as llama-server makes it, without a BOS that `encode` will add."""
        request = json.dumps({"messages": list(messages), "tools": tools or []}).encode()
        text: bytes | None = bridge().render_chat(self._model, request, answer, thinking)
        if text is None:
            raise _failure("cannot render the chat")
        return text.decode(errors="replace")

    def feed(self, tokens: Sequence[int], position: int, keep: int = 1) -> NDArray[np.float32]:
        ids = np.array(tokens, np.int32)
        logits = np.empty((keep, self.size), np.float32)
        fed = bridge().feed(
            self._model, ids.ctypes.data, len(ids), position, keep, logits.ctypes.data
        )
        if not fed:
            raise _failure(f"rejected {len(ids)} tokens at position {position}", position)
        return logits

    def forget_from(self, position: int) -> bool:
        return bool(bridge().forget_from(self._model, position))

    def state(self) -> bytes | None:
        """The recurrent layers' state, which cannot be cut by position. None if there are none."""
        if not bridge().has_state(self._model):
            return None
        saved = ctypes.create_string_buffer(bridge().save_state(self._model, None, 0))
        bridge().save_state(self._model, saved, len(saved))
        return saved.raw

    def restore(self, state: bytes) -> None:
        if bridge().restore_state(self._model, state, len(state)) != len(state):
            raise _failure("cannot restore its state")
