"""An artifact of any format in its own runtime, with its own tokenizer and template."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from tokenizers.decoders import DecodeStream
from torch import Tensor

from edgeproof import formats
from edgeproof.checkpoint.replies import ReplyParser
from edgeproof.checkpoint.stop_strings import stop_strings, until_stop
from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools, user
from edgeproof.checks.decoding import greedy_tokens
from edgeproof.checks.example import takes_tools
from edgeproof.checks.runner import Runner
from edgeproof.config.pipeline import DEFAULT_CONTEXT
from edgeproof.errors import InputError
from edgeproof.formats.intact import intact_manifest
from edgeproof.formats.locate import locate
from edgeproof.records.manifest import MANIFEST, read_manifest

Prompt = str | Sequence[Message] | Sequence[int]
"""A user's message, a conversation, or token ids that are taken as they stand."""


def open_artifact(path: Path) -> tuple[Runner, Tokenizer]:
    traits, file = locate(path)
    traits.check_installed()
    folder = traits.folder_of(file)
    manifest = intact_manifest(file, folder)
    if manifest is None and (folder / MANIFEST).is_file():  # The model file has been renamed.
        manifest = read_manifest(folder)
    target = formats.get(traits.name)
    tokenizer = target.load_tokenizer(file)
    return target.load(file, manifest.context if manifest else DEFAULT_CONTEXT), tokenizer


class LoadedModel:
    """It holds one conversation's cache, so it takes one call at a time."""

    def __init__(self, path: Path) -> None:
        self._runner, self._tokenizer = open_artifact(path)
        self._calls = 0
        self._stop_strings = stop_strings(self._tokenizer)
        self.context = self._runner.context

    def encode(self, prompt: Prompt, *, tools: Tools = None) -> list[int]:
        """The ids that the model is given for a prompt."""
        if tools and not takes_tools(self._tokenizer):
            raise InputError("This model's chat template takes no tools. Leave them out.")
        parts = [user(prompt)] if isinstance(prompt, str) else list(prompt)
        size = self._tokenizer.backend.get_vocab_size()
        ids = [each for each in parts if isinstance(each, int) and 0 <= each < size]
        messages = [each for each in parts if isinstance(each, dict) and "role" in each]
        if parts and len(parts) in (len(ids), len(messages)):
            return ids or self._tokenizer.chat(messages, tools=tools)
        raise InputError(
            "A prompt is text, a list of messages that each have a role, or a list of token ids."
        )

    def logits(self, prompt: Prompt, *, tools: Tools = None) -> Tensor:
        """The next token's, in fp32: [vocabulary]."""
        tokens = self._begin(prompt, tools, self.context)
        self._runner.reset()
        return self._runner.feed(tokens)[-1]

    def stream(
        self, prompt: Prompt, *, tools: Tools = None, max_tokens: int = 512
    ) -> Iterator[str]:
        """The greedy answer, piece by piece, up to a stop token, `max_tokens` or the context."""
        if max_tokens < 1:
            raise InputError(f"max_tokens is {max_tokens}. Give 1 or more.")
        tokens = self._begin(prompt, tools, self.context - 1)
        return until_stop(self._pieces(tokens, max_tokens, self._calls), self._stop_strings)

    def generate(self, prompt: Prompt, *, tools: Tools = None, max_tokens: int = 512) -> str:
        return "".join(self.stream(prompt, tools=tools, max_tokens=max_tokens))

    def respond(self, prompt: Prompt, *, tools: Tools = None, max_tokens: int = 512) -> Message:
        """The assistant's message, with its thoughts and tool calls parsed."""
        answer = self.generate(prompt, tools=tools, max_tokens=max_tokens)
        return self.parse(answer, prompt, tools=tools)

    def parse(self, answer: str, prompt: Prompt, *, tools: Tools = None) -> Message:
        """The message in an answer that `generate` or `stream` gave to this prompt."""
        opening = self._tokenizer.decode(self.encode(prompt, tools=tools), special=True)
        return ReplyParser(self._tokenizer).parse(answer, opening, tools).message()

    def _begin(self, prompt: Prompt, tools: Tools, most: int) -> list[int]:
        tokens = self.encode(prompt, tools=tools)
        if not 0 < len(tokens) <= most:
            raise InputError(f"The prompt has {len(tokens)} tokens; give 1 to {most}.")
        self._calls += 1
        return tokens

    def _pieces(self, prompt: list[int], most: int, call: int) -> Iterator[str]:
        stops = {*self._runner.stop_ids, *self._tokenizer.stop_ids}
        # Special tokens stay, since they may mark a tool call.
        decoder = DecodeStream(skip_special_tokens=False)
        tokens = islice(greedy_tokens(self._runner, prompt, stops), most)
        while call == self._calls:
            token = next(tokens, None)
            if token is None:
                return
            try:
                piece = decoder.step(self._tokenizer.backend, token)
            except Exception:  # A byte that is not UTF-8 has spoilt the bytes before it.
                decoder = DecodeStream(skip_special_tokens=False)
                piece = "\N{REPLACEMENT CHARACTER}" + self._tokenizer.decode([token], special=True)
            if piece:
                yield piece
        raise InputError("A later call has taken this stream's cache. Finish each stream first.")
