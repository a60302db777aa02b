"""An encoder as the quantiser runs it, over packed rows."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgeproof.checkpoint.encoder import Encoder
from edgeproof.encoders.evaluate import Evaluation
from edgeproof.encoders.forward import Program
from edgeproof.encoders.outputs import log_probabilities
from edgeproof.encoders.packing import packed
from edgeproof.quantize.goal import Distance
from edgeproof.quantize.inventory import NODES_PER_MATRIX, Inventory, Matrix, Part
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.network import ForwardPass, Kernels, Network
from edgeproof.quantize.store import EMBEDDING, Weights
from edgeproof.quantize.waiting import CallRecorder, WaitingPass
from edgeproof.records.encoding import EMBEDDER


class EncoderNetwork(Network):
    """Its `logits` are the file's outputs: [1, texts, width], or a token classifier's for each."""

    corrects_drift = False
    """That pulls a text that is unlike the calibration's towards those that are."""

    def __init__(self, program: Program, scheme: Scheme, folder: Path) -> None:
        self.program = program
        self.matrices = matrices_of(program.encoder)
        self.gains: dict[str, Tensor] = {}
        """What each matrix's input is multiplied by, by its name. Its source is divided by that."""
        weights = Weights(self._source, folder)
        calls = CallRecorder(weights)
        self.logits(torch.tensor([packed(program.reader.encode(["a"])[0])]), calls)
        super().__init__(self._inventory(calls), weights, scheme)

    def logits(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        return self.program.run(Evaluation(tokens, kernels, self.matrices, self.gains))

    def states(self, tokens: Tensor) -> Tensor:
        """The original's vector for each token, before any pooling or head."""
        return self.program.states(
            Evaluation(tokens, Kernels(self.weights), self.matrices, self.gains)
        )

    def logits_by_row(self, tokens: Tensor, kernels: Kernels) -> Iterator[Tensor]:
        encoding = self.program.encoder.encoding
        for row in tokens.split(1):
            yield log_probabilities(self.logits(row, kernels)[0], encoding).flatten(0, -2)

    def start(self, tokens: Tensor, kernels: Kernels) -> ForwardPass:
        return WaitingPass(self, tokens, kernels)

    def drawn_gradient(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Every output's squared error counts, since a classifier is sure of nearly every text."""
        noise = torch.randn(logits.shape, generator=generator, device="cpu").to(logits.device)
        return noise / logits.norm(dim=-1, keepdim=True) if self._embeds else noise

    def distance(self, tokens: Tensor, first: Kernels, second: Kernels) -> Distance:
        if not self._embeds:
            return super().distance(tokens, first, second)
        rows = [(self.logits(row, first), self.logits(row, second)) for row in tokens.split(1)]
        cosines = torch.cat([F.cosine_similarity(one[0], other[0]) for one, other in rows])
        return Distance(1 - float(cosines.mean()), top1=1, tokens=len(cosines))

    @property
    def _embeds(self) -> bool:
        return self.program.encoder.encoding.kind == EMBEDDER

    def _source(self, name: str) -> Tensor:
        weight = self.program.encoder.get_parameter(name)
        gain = self.gains.get(name.removesuffix(".weight"))
        return weight if gain is None else weight / gain

    def _inventory(self, calls: CallRecorder) -> Inventory:
        encoder = self.program.encoder
        table = self.matrices[encoder.model.get_input_embeddings()]
        blocks = list(calls.first_inputs)
        heads = [part for part in self.program.head if isinstance(part, nn.Module)]
        small = [each for each in encoder.model.parameters() if each.dim() == 1]
        others = [each for part in (*heads, encoder.steps) for each in part.parameters()]
        has_positions = getattr(self.program.body, "embeddings", None) is not None
        return Inventory(
            units=tuple(calls.units(blocks)),
            tables=(table,),
            unquantized=(),
            floats=sum(each.numel() for each in {*small, *others})
            + has_positions * encoder.encoding.limit * table.width,
            nodes=NODES_PER_MATRIX * len(blocks),
            vocabulary=table.rows,
        )


def matrices_of(encoder: Encoder) -> Mapping[nn.Module, Matrix]:
    table = encoder.model.get_input_embeddings()
    matrices = {}
    for module, name in encoder.names.items():
        if module is table:
            rows, width = table.weight.shape
            matrices[module] = Matrix(EMBEDDING, f"{name}.weight", rows, width, Part.EMBEDDING)
        elif isinstance(module, nn.Linear):
            matrices[module] = Matrix(
                name, f"{name}.weight", module.out_features, module.in_features
            )
    return matrices
