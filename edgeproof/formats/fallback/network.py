"""The fallback route's model, as the quantiser runs it: transformers' own forward pass.

Each linear layer and table calls the quantiser's kernels.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from edgeproof.formats.fallback.layers import Experts, embed_with, make_plain
from edgeproof.graph.evaluate import places_for
from edgeproof.graph.nodes import EmbedPosition
from edgeproof.quantize.inventory import NODES_PER_MATRIX, Inventory, Matrix, Part
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.network import ForwardPass, Kernels, Network
from edgeproof.quantize.store import EMBEDDING, Weights
from edgeproof.quantize.waiting import CallRecorder, WaitingPass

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
        calls = CallRecorder(weights)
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
        return WaitingPass(self, tokens, kernels)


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
    model: PreTrainedModel, matrices: dict[nn.Module, Matrix], calls: CallRecorder
) -> Inventory:
    expert_counts = {each.count for each in model.modules() if isinstance(each, Experts)}

    def stays_in_floats(matrix: Matrix) -> bool:
        # Rounding a router would choose other experts.
        is_router = matrix.rows in expert_counts and matrix.name.endswith(("gate", "router"))
        return matrix.is_tiny or is_router

    blocks = [matrix for matrix in calls.first_inputs if not matrix.is_head]
    unquantized = list(filter(stays_in_floats, blocks))
    units = calls.units(matrix for matrix in blocks if not stays_in_floats(matrix))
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
