"""Any encoder, ours or another tool's, in onnxruntime on the CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edgeproof.checkpoint.reader import INPUTS
from edgeproof.encoders.evaluate import pooled
from edgeproof.errors import RunnerError
from edgeproof.formats.encoder_interface import EncoderFile
from edgeproof.formats.onnx.running.runner import open_session, session_options
from edgeproof.records.encoding import Text

OUTPUTS = ("sentence_embedding", "logits", "last_hidden_state", "token_embeddings")


class EncoderSession:
    def __init__(self, file: EncoderFile) -> None:
        self.file = file
        self.session = open_session(file.path, session_options())
        self.inputs = [each.name for each in self.session.get_inputs()]
        unknown = sorted(set(self.inputs) - set(INPUTS))
        if unknown:
            raise RunnerError(f"{file.path.name} takes {unknown[0]}, which no tokenizer gives.")
        names = [each.name for each in self.session.get_outputs()]
        self.output = next((name for name in OUTPUTS if name in names), names[0])

    def run(self, texts: Sequence[Text]) -> list[Tensor]:
        inputs = self.file.reader.padded(texts)
        try:
            (y,) = self.session.run(
                [self.output], {name: inputs[name].numpy() for name in self.inputs}
            )
        except Exception as error:  # onnxruntime's errors share no base class.
            raise RunnerError(f"onnxruntime cannot run {self.file.path.name}: {error}") from None
        outputs = torch.from_numpy(y).float()
        if outputs.dim() != 3:
            return list(outputs)
        lengths = inputs["attention_mask"].sum(1)
        return [self._finished(row[:length]) for row, length in zip(outputs, lengths, strict=True)]

    def ids(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.file.reader.encode(texts)]

    def _finished(self, tokens: Tensor) -> Tensor:
        """A file with a vector for each token leaves pooling and normalising to its caller."""
        encoding = self.file.encoding
        if not encoding.pooling:
            return tokens
        vector = torch.cat([pooled(tokens, mode) for mode in encoding.pooling])
        return F.normalize(vector, dim=0) if encoding.normalized else vector
