"""Put a step that ExecuTorch lowered inside a `forward` that takes any prompt and any return.

The step takes a bounded number of tokens, so the method loops. Keys and values are kept by
position. A recurrent state is not, so a return computes it again from the tokens, starting at the
last call of several tokens, which is where chat clients go back to, or else at position 0.
"""

from dataclasses import asdict
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.schema import Program

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.container import Container, Table, union


def looped(container: Container, lowered: ExecutorchProgramManager, context: int) -> Table:
    """The `forward` method, as the container's table."""
    program = lowered.executorch_program
    (plan,) = program.execution_plan
    m = Assembler("forward", container)
    _adopt(m, program, lowered._named_data)
    fed, at, *state = (Value(i, tuple(plan.values[i].val.sizes)) for i in plan.inputs)
    results = plan.outputs[-1 - len(state) :]
    logits, *after = (Value(i, tuple(plan.values[i].val.sizes)) for i in results)

    tokens = m.tensor(1, context, dtype=torch.int64, kept=True)
    history = m.tensor(1, context, dtype=torch.int64, kept=True)
    positions = m.tensor(context, dtype=torch.int64, kept=True)
    total = m.number("aten::sym_size.int", tokens, 1)
    opening = _slice(m, positions, 0, 0, 1, m.tensor(1, dtype=torch.int64))
    first = m.number("aten::_local_scalar_dense", opening)
    end = m.number("add", first, total)
    start = m.number("add", first, 0)
    reached = m.value(0)  # Numbers, like kept tensors, last from one call to the next.
    for fault in (("lt", first, 0), ("gt", first, reached), ("gt", end, context)):
        with m.when(m.number(*fault)):
            m.fail()
    longer = m.tensor(1, context, dtype=torch.int64)
    _copy(m, m.call("slice_scatter.out", history, tokens, 1, first, end, 1, out=longer), history)

    if state:
        now = m.tensor(*state[0].shape, kept=True)
        saved = m.tensor(*state[0].shape, kept=True)
        saved_at = m.value(0)
        for cause in (("eq", first, 0), ("gt", saved_at, first)):
            with m.when(m.number(*cause)):
                m.call("full.out", list(saved.shape), 0.0, out=saved)
                m.number("add", 0, 0, out=saved_at)
        for cause in (("eq", first, 0), ("lt", first, reached)):
            with m.when(m.number(*cause)):
                _copy(m, saved, now)
                m.number("add", saved_at, 0, out=start)
    m.number("add", start, 0, out=reached)

    loop = len(m.instructions)
    stop = m.number("sym_min", m.number("add", start, fed.shape[1]), end)
    _slice(m, history, 1, start, stop, fed)
    m.call("full.out", [1], start, out=at)
    if state:
        with m.when(m.number("eq", start, first)), m.when(m.number("gt", total, 1)):
            _copy(m, now, saved)
            m.number("add", first, 0, out=saved_at)
        _copy(m, now, state[0])
    (chain,) = plan.chains
    m.instructions += [_table("instr_args", each.instr_args) for each in chain.instructions]
    if state:
        _copy(m, after[0], now)
    for number in (start, reached):
        m.number("add", stop, 0, out=number)
    m.jump_unless(m.number("ge", start, end), loop)

    method = m.finish([tokens, positions], [logits])
    method["non_const_buffer_sizes"] += plan.non_const_buffer_sizes[1:]
    return method


def _adopt(m: Assembler, program: Program, named: Any) -> None:
    """Start an empty method with the step's values, operators and delegates, at their indices."""
    (plan,) = program.execution_plan
    container = m.container
    m.values += [_table("val", each.val) for each in plan.values]
    for value in (each["val"] for each in m.values):
        if "allocation_info" in value:
            value["allocation_info"]["memory_id"] += 1  # The assembler plans the first arena.
        if value.get("data_buffer_idx"):
            constant = _bytes(program.constant_buffer[value["data_buffer_idx"]].storage)
            value["data_buffer_idx"] = container.add_constant(constant)
    m.operators += [f"{each.name}.{each.overload}".removesuffix(".") for each in plan.operators]
    for delegate in plan.delegates:
        segment = container.add_segment(
            program.backend_delegate_data[delegate.processed.index].data
        )
        data = {"location": "SEGMENT", "index": segment}
        m.delegates.append({"id": delegate.id, "processed": data, "compile_specs": []})
    for key, entry in named.pte_data.items() if named else ():
        # By way of the container, so that a tied head shares the embedding's bytes.
        name = container.add_named(_bytes(named.buffers[entry.buffer_index]))
        container.names[key] = container.names.pop(name)


def _table(field: str, item: Any) -> Table:
    fields = asdict(item, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
    return union(field, type(item).__name__, **fields)


def _bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data) or bytearray(1), dtype=torch.uint8)


def _slice(m: Assembler, x: Value, axis: int, start: Any, stop: Any, out: Value) -> Value:
    return m.call("slice_copy.Tensor_out", x, axis, start, stop, 1, out=out)


def _copy(m: Assembler, x: Value, out: Value) -> None:
    _slice(m, x, 0, 0, x.shape[0], out)
