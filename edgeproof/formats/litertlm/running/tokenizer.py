"""The tokenizer and template inside a file, so that one from anywhere needs nothing beside it."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import decoders

from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.litertlm.container import Container, SectionType
from edgeproof.formats.litertlm.running.parrot import Parrot


class HeldTokenizer(Tokenizer):
    """The engine encodes and renders. The backend only decodes."""

    def __init__(self, file: Path) -> None:
        container = Container(file)
        metadata = container.metadata()
        self.path = file
        self.parrot = Parrot(metadata, container.tokenizer(), container.vocabulary())
        self.backend = _backend(container)
        self.special = {}
        self.stop_ids = self.parrot.stop_ids
        self.template = metadata.jinja_prompt_template or None
        self.templates = {"default": self.template} if self.template else {}
        self.has_chats = bool(self.template) or metadata.HasField("prompt_templates")
        self.prefix = self.parrot.start
        self.bos_id = next(iter(self.prefix), None)

    def encode(self, text: str) -> list[int]:
        start = self.decode(self.prefix, special=True)
        if start and text.startswith(start):  # SentencePiece would spell it out.
            return self.prefix + list(self.parrot.engine.tokenize(text.removeprefix(start)))
        return list(self.parrot.engine.tokenize(text))

    def render(self, messages: Sequence[Message], answer: bool = True, tools: Tools = None) -> str:
        if not self.has_chats:
            return super().render(messages, answer, tools)
        try:
            text = self.parrot.render(messages, tools, answer)
        except RunnerError as error:
            raise InputError(f"The chat template rejected a conversation: {error}") from None
        return self.decode(self.prefix, special=True) + text


def _backend(container: Container) -> tokenizers.Tokenizer:
    section = container.tokenizer()
    if section.type == SectionType.HF_Tokenizer_Zlib:
        return tokenizers.Tokenizer.from_str(container.tokenizer_json())
    pieces = SentencePieceProcessor(model_proto=section.content())
    vocabulary = {pieces.id_to_piece(token): token for token in range(pieces.vocab_size())}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.add_special_tokens([text for text, at in vocabulary.items() if pieces.is_control(at)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if pieces.encode("a", out_type=str)[0].startswith("▁"):
        steps.append(decoders.Strip(" ", 1))
    backend.decoder = decoders.Sequence(steps)
    return backend
