"""Any LLM `.pte`, ours or another tool's, in the ExecuTorch runtime."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from edgeproof.errors import RunnerError
from edgeproof.formats.executorch.library import load_runtime

RING_FACT = "get_ring_size"


class PteRunner:
    keeps_all = False

    def __init__(self, path: Path, context: int) -> None:
        try:
            self.program = load_runtime().load_program(path)
            self.forward = self.program.load_method("forward")
        except (RuntimeError, KeyError) as error:
            raise RunnerError(f"ExecuTorch cannot load {path.name}: {error}") from None
        if not self.forward or self.forward.metadata.num_inputs() != 2:
            raise RunnerError(
                f"{path.name} is not an LLM with a cache: forward(tokens, positions)."
            )
        self.all_positions = self.forward.metadata.input_tensor_meta(1).sizes()[0] > 1
        longest = self.fact("get_max_seq_len") or [context]
        self.context: int = (self.fact("get_max_context_len") or longest)[0]
        self.step: int = 1 if self.fact("enable_dynamic_shape") == [False] else longest[0]
        self.stop_ids = self.fact("get_eos_ids") or self.fact("get_eos_id")
        self.ring = next(iter(self.fact(RING_FACT)), None)
        self.position = 0

    def fact(self, name: str) -> list[int]:
        if name not in self.program.method_names:
            return []
        answer = [each for each in self.program.load_method(name).execute([]) if each is not None]
        return [x for each in answer for x in torch.as_tensor(each).flatten().tolist()]

    def reset(self) -> None:
        self.position = 0

    def go_back(self, position: int) -> None:
        self.position = position

    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        """Steps as the stock runner does: in chunks of the length that the file declares."""
        for chunk in torch.tensor([tokens]).split(self.step, 1):
            count = chunk.shape[1]
            positions = torch.arange(count if self.all_positions else 1) + self.position
            try:
                logits: Tensor = self.forward.execute((chunk, positions))[0]
            except RuntimeError as error:
                raise RunnerError(
                    f"ExecuTorch rejected {count} tokens at position {self.position}, though the "
                    f"file declares steps of {self.step} and a context of {self.context}: {error}",
                    self.position,
                ) from None
            self.position += count
        return logits.reshape(-1, logits.shape[-1])[-1:].float()
