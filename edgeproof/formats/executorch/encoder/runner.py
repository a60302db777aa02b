"""Any encoder's `.pte` that takes ids and a mask, in the ExecuTorch runtime."""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgeproof.checkpoint.reader import INPUTS
from edgeproof.errors import RunnerError
from edgeproof.formats.encoder_interface import EncoderFile
from edgeproof.formats.executorch.library import load_runtime
from edgeproof.records.encoding import TAGGER, Text


class EncoderPte:
    def __init__(self, file: EncoderFile) -> None:
        self.file = file
        try:
            self.program = load_runtime().load_program(file.path)
            self.forward = self.program.load_method("forward")
        except (RuntimeError, KeyError) as error:
            raise RunnerError(f"ExecuTorch cannot load {file.path.name}: {error}") from None
        self.inputs = INPUTS[: self.forward.metadata.num_inputs()]

    def run(self, texts: Sequence[Text]) -> list[Tensor]:
        """The file takes one text at a time. Each is padded as it would be in a batch."""
        padded = self.file.reader.padded(texts)
        return [
            self.feed({name: rows[at] for name, rows in padded.items()}) for at in range(len(texts))
        ]

    def ids(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.file.reader.encode(texts)]

    def feed(self, inputs: dict[str, Tensor]) -> Tensor:
        """Each input is [tokens]."""
        try:
            y: Tensor = self.forward.execute([inputs[name][None].clone() for name in self.inputs])[
                0
            ]
        except RuntimeError as error:
            count = len(inputs["input_ids"])
            raise RunnerError(f"ExecuTorch rejected a text of {count} tokens: {error}") from None
        y = y.float().clone().squeeze(0) if y.dim() > 1 else y.float().clone()
        return y[: int(inputs["attention_mask"].sum())] if self.file.encoding.kind == TAGGER else y

    def feed_ids(self, ids: list[int]) -> Tensor:
        """As react-native-executorch does, which cuts a long text at its end."""
        row = torch.tensor(ids[: self.file.encoding.limit])
        return self.feed(
            dict(zip(INPUTS, (row, torch.ones_like(row), torch.zeros_like(row)), strict=True))
        )
