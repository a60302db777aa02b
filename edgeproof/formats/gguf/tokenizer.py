"""The tokenizer and template inside a file, so that one from anywhere needs nothing beside it."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders

from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.serving import trained_thinking


class HeldTokenizer(Tokenizer):
    """llama.cpp encodes and renders. The backend only decodes."""

    def __init__(self, file: Path) -> None:
        self.path = file
        self.llama = Llama(file)
        llama = self.llama
        vocabulary = {llama.text_of(token): token for token in range(llama.size)}
        self.backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        self.backend.add_special_tokens([t for t, i in vocabulary.items() if llama.is_control(i)])
        self.backend.decoder = _decoder(llama)
        self.special = {}
        self.stop_ids = llama.stop_ids
        self.template = llama.template
        self.templates = {"default": self.template} if self.template else {}
        self.thinks = trained_thinking(self.template) is not False
        framed = llama.encode("a", framed=True)[:1]
        self.prefix = framed if framed != llama.encode("a")[:1] else []
        self.bos_id = next(iter(self.prefix), None)

    def encode(self, text: str) -> list[int]:
        return self.llama.encode(text)

    def render(self, messages: Sequence[Message], answer: bool = True, tools: Tools = None) -> str:
        if not self.template:
            return super().render(messages, answer, tools)
        try:
            text = self.llama.render(messages, answer, tools, self.thinks)
        except RunnerError as error:
            raise InputError(f"The chat template rejected a conversation: {error}") from None
        return "".join(map(self.llama.text_of, self.prefix)) + text


def _decoder(llama: Llama) -> decoders.Decoder:
    spaced = "".join(map(llama.text_of, llama.encode("a b")))
    if "▁" not in spaced:
        return decoders.ByteLevel()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if spaced.startswith("▁"):
        steps.append(decoders.Strip(" ", 1))
    return decoders.Sequence(steps)
