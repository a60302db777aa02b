"""Any LLM `.pte`, ours or another tool's, in the ExecuTorch runtime."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgeproof.errors import RunnerError


@cache
def load_runtime() -> Any:
    """The runtime, with the quantised and LLM kernels registered."""
    from executorch.extension.pybindings import portable_lib

    extension = Path(portable_lib.__file__).parents[1]
    # Importing the Python side of these libraries would import all of torch's compiler as well.
    for folder in (extension / "llm/custom_ops", extension.parent / "kernels/quantized"):
        torch.ops.load_library(next(folder.glob("*_aot_lib.*")))
    # The runtime takes every core unless told. Follow torch, which follows OMP_NUM_THREADS.
    if portable_lib._threadpool_get_thread_count() != torch.get_num_threads():
        portable_lib._unsafe_reset_threadpool(torch.get_num_threads())
    return portable_lib


class PteRunner:
    keeps_all = False

    def __init__(self, path: Path, context: int) -> None:
        try:
            self.module = load_runtime()._load_for_executorch(str(path))
            forward = self.module.method_meta("forward")
        except RuntimeError as error:
            raise RunnerError(f"ExecuTorch cannot load {path.name}: {error}") from None
        if forward.num_inputs() != 2:
            raise RunnerError(
                f"{path.name} is not an LLM with a cache: forward(tokens, positions)."
            )
        self.all_positions = forward.input_tensor_meta(1).sizes()[0] > 1
        longest = self._fact("get_max_seq_len") or [context]
        self.context: int = (self._fact("get_max_context_len") or longest)[0]
        self.step: int = 1 if self._fact("enable_dynamic_shape") == [False] else longest[0]
        self.stop_ids = self._fact("get_eos_ids") or self._fact("get_eos_id")
        self.position = 0

    def _fact(self, name: str) -> list[int]:
        if name not in self.module.method_names():
            return []
        answer = self.module.run_method(name, [])
        return [
            x
            for each in answer
            if each is not None
            for x in torch.as_tensor(each).flatten().tolist()
        ]

    def reset(self) -> None:
        self.position = 0

    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        """Steps as the stock runner does: in chunks of the length that the file declares."""
        for chunk in torch.tensor([tokens]).split(self.step, 1):
            count = chunk.shape[1]
            positions = torch.arange(count if self.all_positions else 1) + self.position
            try:
                logits: Tensor = self.module.forward((chunk, positions))[0]
            except RuntimeError as error:
                raise RunnerError(
                    f"ExecuTorch rejected {count} tokens at position {self.position}, though the "
                    f"file declares steps of {self.step} and a context of {self.context}: {error}",
                    self.position,
                ) from None
            self.position += count
        return logits.reshape(-1, logits.shape[-1])[-1:].float()
