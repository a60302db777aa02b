"""The fallback route's model, as the quantiser runs it: transformers' own forward pass.

Each linear layer and table calls the quantiser's kernels. A pass that must wait before a layer is
a greenlet, so nothing is assumed about how a model arranges its blocks.
"""

from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from transformers import PreTrainedModel

from edgeproof.formats.fallback.layers import Experts, embed_with, make_plain
from edgeproof.graph.evaluate import places_for
from edgeproof.graph.nodes import EmbedPosition
from edgeproof.quantize.inventory import NODES_PER_MATRIX, Inventory, Matrix, Part, Unit
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.network import ForwardPass, Kernels, Network
from edgeproof.quantize.store import EMBEDDING, Weights

BATCH = 2
"""So many rows' logits are held at once."""
POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_RUNNING: ContextVar[tuple[Tensor, Kernels]] = ContextVar("running")
"""The tokens and the kernels of the pass that is running. Each greenlet has its own."""


class ModuleNetwork(Network):
    """It takes the model over, which then runs only through this."""

    def __init__(self, model: PreTrainedModel, weights: Weights, scheme: Scheme) -> None:
        make_plain(model)
        self.model = model
        matrices = matrices_of(model)
        for module, matrix in matrices.items():
            if isinstance(module, nn.Embedding):
                vars(module)["forward"] = partial(embed_with, partial(_lookup, matrix), module)
            elif type(module) is nn.Linear:
                vars(module)["forward"] = partial(_linear, matrix, module)
        calls = _CallRecorder(weights)
        self.logits(torch.arange(3)[None], calls)
        super().__init__(_inventory(model, matrices, calls), weights, scheme)

    def logits(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        before = _RUNNING.set((tokens, kernels))
        try:
            logits: Tensor = self.model(input_ids=tokens, use_cache=False).logits
            return logits
        finally:
            _RUNNING.reset(before)

    def logits_by_row(self, tokens: Tensor, kernels: Kernels) -> Iterator[Tensor]:
        for batch in tokens.split(BATCH):
            yield from self.logits(batch, kernels)

    def start(self, tokens: Tensor, kernels: Kernels) -> ForwardPass:
        return _ModulePass(self, tokens, kernels)


class _ModulePass(ForwardPass):
    def __init__(self, network: ModuleNetwork, tokens: Tensor, kernels: Kernels) -> None:
        self.kernels = _WaitingKernels(kernels)
        self.greenlet = greenlet(lambda: network.logits(tokens, self.kernels))
        self.input = torch.empty(0)

    def input_of(self, unit: Unit) -> Tensor:
        if self.kernels.wait_at != unit.first.name:
            self.kernels.wait_at = unit.first.name
            self.input = self.greenlet.switch()
            assert not self.greenlet.dead, f"The model did not call {unit.first.name}."
        return self.input

    def close(self) -> None:
        self.greenlet.throw()


class _WaitingKernels(Kernels):
    """Other kernels, which hand one matrix's input to the parent greenlet before they use it."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels.weights)
        self.kernels = kernels
        self.wait_at: str | None = None

    def lookup(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self.kernels.lookup(table, tokens)

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        if matrix.name == self.wait_at:
            parent = getcurrent().parent
            assert parent is not None
            parent.switch(x)
        return self.kernels.linear(matrix, x)


class _CallRecorder(Kernels):
    """The original's kernels, which note what each matrix reads first, and how often it is used."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.first_inputs: dict[Matrix, Tensor] = {}
        self.uses = Counter[Matrix]()

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        self.first_inputs.setdefault(matrix, x)
        self.uses[matrix] += 1
        return super().linear(matrix, x)


def matrices_of(model: PreTrainedModel) -> dict[nn.Module, Matrix]:
    """The matrix of each linear layer and table of a plain model. A tied pair has one."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tied = head.weight is embedding.weight
    experts = {each.down: each.count for each in model.modules() if isinstance(each, Experts)}
    matrices: dict[nn.Module, Matrix] = {}
    for name, module in model.named_modules():
        is_plain = type(module) is nn.Linear or isinstance(module, nn.Embedding)
        if not is_plain and module not in (embedding, head):
            continue
        part = Part.BLOCKS
        if module is head:
            part = Part.TIED if tied else Part.HEAD
        elif module is embedding:
            part = Part.EMBEDDING
        elif isinstance(module, nn.Embedding):
            part = Part.OTHER_TABLES
        rows, width = module.weight.shape
        stored_as = EMBEDDING if module is embedding else name
        count = experts.get(module, 1)
        matrices[module] = Matrix(stored_as, f"{name}.weight", rows, width, part, count)
    if tied:
        matrices[embedding] = matrices[head]
    return matrices


def _inventory(
    model: PreTrainedModel, matrices: dict[nn.Module, Matrix], calls: _CallRecorder
) -> Inventory:
    expert_counts = {each.count for each in model.modules() if isinstance(each, Experts)}
    by_input: dict[int, list[Matrix]] = {}
    unquantized = []
    for matrix, x in calls.first_inputs.items():
        # Rounding a router would choose other experts.
        is_router = matrix.rows in expert_counts and matrix.name.endswith(("gate", "router"))
        if matrix.is_head:
            continue
        if matrix.is_tiny or is_router:
            unquantized.append(matrix)
        else:
            by_input.setdefault(id(x), []).append(matrix)
    units = [
        Unit(tuple(readers), reused=any(calls.uses[matrix] > 1 for matrix in readers))
        for readers in by_input.values()
    ]
    head = matrices[model.get_output_embeddings()]
    tables = [replace(head, observed=head in calls.first_inputs)]
    if not head.is_embedding:
        tables.insert(0, matrices[model.get_input_embeddings()])
    listed = {model.get_parameter(each.weight) for each in (*calls.first_inputs, *tables)}
    return Inventory(
        units=tuple(units),
        tables=tuple(tables),
        unquantized=tuple(unquantized),
        floats=sum(each.numel() for each in model.parameters() if each not in listed),
        nodes=NODES_PER_MATRIX * len(matrices),
        vocabulary=head.rows,
    )


def _linear(matrix: Matrix, module: nn.Module, x: Tensor) -> Tensor:
    _, kernels = _RUNNING.get()
    y = kernels.linear(matrix, x.float())
    if isinstance(module.bias, Tensor):
        return y + module.bias.float()
    return _changeable(y)


def _lookup(table: Matrix, indices: Tensor) -> Tensor:
    tokens, kernels = _RUNNING.get()
    if table.name.endswith(POSITION_TABLES):
        indices = _spread(table, indices, tokens)
    return _changeable(kernels.lookup(table, indices))


def _spread(table: Matrix, indices: Tensor, tokens: Tensor) -> Tensor:
    """Rows all over a table of learned positions, as a graph's calibration takes them."""
    positions = torch.arange(tokens.shape[1])
    offset = int(indices.flatten()[0])
    if indices.dim() != 2 or not torch.equal(indices[0], positions + offset):
        return indices
    node = EmbedPosition(
        name=table.name,
        inputs=(),
        shape=(table.width,),
        weight=table.weight,
        rows=table.rows,
        offset=offset,
        spread=True,
    )
    return places_for(node, tokens, positions)


def _changeable(y: Tensor) -> Tensor:
    """A model may change a layer's output in place, which autograd allows only on a copy."""
    return y.clone() if y.requires_grad else y
