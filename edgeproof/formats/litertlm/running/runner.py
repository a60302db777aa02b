"""Token ids in and logits out, through the engine itself.

The engine takes only text, and gives only text and scores. So it is given a copy of the file whose
tokenizer reads "17 402" as those two ids, and its debugger shows the logits behind the scores.
Every other section, the model's included, has the file's own bytes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import litert_lm
import tokenizers
import torch
from torch import Tensor

from edgeproof.errors import EdgeproofError, RunnerError
from edgeproof.formats.litertlm.container import TOKENIZERS, Container, Section, SectionType
from edgeproof.formats.litertlm.running.engine import WatchedEngine, refusals, rewind
from edgeproof.formats.litertlm.running.parrot import Parrot


class EngineRunner:
    keeps_all = True

    def __init__(self, file: Path, context: int, gpu: bool = False) -> None:
        container = Container(file)
        self.context, capacity = _limits(container, context)
        self.stop_ids = _stop_ids(container)
        sections = _with_numerals(container)
        self._watched = WatchedEngine(
            f"{file.stem}.litertlm", sections, gpu=gpu, max_num_tokens=capacity
        )
        self._session: Any = None
        self.reset()

    def reset(self) -> None:
        if self._session:
            self._session.close()
        with refusals("start a session"):
            self._session = self._watched.engine.create_session(apply_prompt_template=False)
        self.position = 0

    def prefill(self, tokens: Sequence[int]) -> None:
        """Append tokens. The engine keeps the last one for its next step."""
        self._check_room(tokens)
        with refusals("read a prompt", self.position), self._watched.unwatched():
            self._session.run_prefill([_numerals(tokens)])
        self.position += len(tokens)

    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        self._check_room(tokens)
        read = len(tokens) - keep + 1
        self.prefill(tokens[:read])
        with refusals("decode", self.position):
            self._session.run_text_scoring([_numerals([*tokens[read:], 0])])
            self.position += keep - 1
            rewind(self._session, self.position)  # Or it counts the token that was only scored.
        (logits,) = self._watched.captured("post_logits")
        if len(logits) != keep:
            raise EdgeproofError(f"LiteRT-LM's logits were not written to {self._watched.folder}.")
        return torch.cat(logits).flatten(0, 1).float()

    def _check_room(self, tokens: Sequence[int]) -> None:
        if self.position + len(tokens) > self.context:
            raise RunnerError(f"its context ends at {self.context} tokens", self.context)


def _limits(container: Container, context: int) -> tuple[int, int]:
    """How many tokens surely fit, and its caches' length. A prefill needs room for its padding."""
    padding = min(container.prefill_lengths())
    with refusals(f"read {container.file.name}"), litert_lm.ModelInfo(container.file) as info:
        if info.is_dynamic_context:
            return context, context + padding
        declared = info.max_context_tokens
    capacity = container.cache_length() or declared or context
    return min(declared or capacity, capacity - padding), capacity


def _stop_ids(container: Container) -> list[int]:
    """As the engine reads them. A file may give them as text."""
    return Parrot(container.metadata(), container.tokenizer(), container.vocabulary()).stop_ids


def _numerals(tokens: Sequence[int]) -> str:
    return " ".join(map(str, tokens))


def _with_numerals(container: Container) -> list[Section]:
    vocabulary = {str(token): token for token in range(container.vocabulary())}
    numerals = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0"))
    numerals.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    metadata = container.metadata()
    metadata.ClearField("start_token")
    replaced = (*TOKENIZERS, SectionType.LlmMetadataProto)
    return [
        Section.of(SectionType.LlmMetadataProto, metadata.SerializeToString()),
        Section.of_tokenizer(numerals.to_str().encode()),
        *(section for section in container.sections if section.type not in replaced),
    ]
