"""Any GGUF file in llama.cpp, with its cache reused between turns as llama-server reuses it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from edgeproof.formats.gguf.library import Llama

CHECKPOINTS = 4


class GgufRunner:
    keeps_all = True
    ring: int | None = None

    def __init__(self, file: Path, context: int) -> None:
        self.llama = Llama(file, context, torch.get_num_threads())
        self.context = context
        self.stop_ids = self.llama.stop_ids
        self.tokens: list[int] = []
        self.checkpoints: dict[int, bytes] = {}
        """A recurrent state as it stood before each of the latest prompts."""

    def reset(self) -> None:
        self.go_back(0)

    def go_back(self, position: int) -> None:
        self.checkpoints = {at: state for at, state in self.checkpoints.items() if at <= position}
        del self.tokens[position:]
        if self.llama.forget_from(position):
            return
        start = max(self.checkpoints, default=0)
        if start:
            self.llama.restore(self.checkpoints[start])
        self.llama.forget_from(start)
        if start < position:
            self.llama.feed(self.tokens[start:], start)

    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        position = len(self.tokens)
        starts_a_turn = position > 0 and len(tokens) > 1
        state = self.llama.state() if starts_a_turn else None
        if state:
            latest = [*self.checkpoints.items(), (position, state)]
            self.checkpoints = dict(latest[-CHECKPOINTS:])
        logits = self.llama.feed(tokens, position, keep)
        self.tokens += tokens
        return torch.from_numpy(logits)
