"""Assemble one ExecuTorch method: values, kernel calls, jumps, and a plan for their memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from edgeproof.formats.executorch.writing.container import Container, Table, aligned, union

SCALAR_TYPES = {
    torch.uint8: "BYTE",
    torch.int8: "CHAR",
    torch.int64: "LONG",
    torch.float32: "FLOAT",
    torch.bfloat16: "BFLOAT16",
    torch.bool: "BOOL",
}
OVERREAD = 128
"""XNNPACK's kernels may read this far past the end of a tensor."""


@dataclass(frozen=True)
class Value:
    """A slot in the method: a number, or a tensor with its largest shape."""

    index: int
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32


class Assembler:
    def __init__(self, name: str, container: Container) -> None:
        self.name = name
        self.container = container
        self.values: list[Table] = []
        self.instructions: list[Table] = []
        self.operators: list[str] = []
        self.delegates: list[Table] = []
        self.blobs: dict[bytes, int] = {}
        self.constants: dict[tuple[int, tuple[int, ...], torch.dtype], Value] = {}
        self.literals: dict[tuple[type, Any], Value] = {}
        self.sizes: dict[int, int] = {}
        self.spans: dict[int, tuple[float, float]] = {}
        self.viewed: dict[int, int] = {}
        self.aliases: dict[int, int] = {}

    def value(self, item: Any) -> Value:
        match item:
            case Value():
                return item
            case None:
                return self._add("Null")
            case bool():
                return self._add("Bool", bool_val=item)
            case int():
                return self._add("Int", int_val=item)
            case float():
                return self._add("Double", double_val=item)
            case str():
                return self._add("String", string_val=item)
            case Tensor():
                return self.constant(item)
        items = [self._argument(each) for each in item]
        self._use(items)
        return self._add(
            "TensorList" if items[0].shape else "IntList", items=[v.index for v in items]
        )

    def constant(self, tensor: Tensor) -> Value:
        index = self.container.add_constant(tensor)
        key = (index, tuple(tensor.shape), tensor.dtype)
        if key not in self.constants:
            self.constants[key] = self._tensor(*key[1:], data_buffer_idx=index)
        return self.constants[key]

    def tensor(self, *shape: int, dtype: torch.dtype = torch.float32, kept: bool = False) -> Value:
        """A tensor up to this shape. A kept one is never overwritten, within a call or between."""
        value = self._tensor(shape, dtype, shape_dynamism="DYNAMIC_BOUND")
        self.sizes[value.index] = aligned(math.prod(shape) * dtype.itemsize + OVERREAD)
        if kept:
            self.spans[value.index] = (0, math.inf)
        return value

    def view(self, x: Value, *shape: int, sizes: Any = None) -> Value:
        """`x` in another shape, without a copy. `sizes` is the shape at run time."""
        out = self._tensor(shape, x.dtype, shape_dynamism="DYNAMIC_BOUND")
        self.viewed[out.index] = self.viewed.get(x.index, x.index)
        self._kernel("executorch_prim::et_view.default", [x, sizes or shape, out])
        return out

    def part(self, x: Value, sizes: list[Value | int], *shape: int) -> Value:
        """The start of a kept tensor, without a copy. `sizes` is the shape at run time."""
        out = self._tensor(shape, x.dtype, shape_dynamism="DYNAMIC_BOUND")
        self.aliases[out.index] = x.index
        # A view must hold every element. `empty` sets a size and leaves the memory as it is.
        return self.call("empty.out", sizes, None, out=out)

    def cut(self, x: Value, axis: int, start: Value | int, end: Value | int, most: int) -> Value:
        """A copy of up to `most` places along an axis."""
        out = self.tensor(*x.shape[:axis], most, *x.shape[axis + 1 :], dtype=x.dtype)
        return self.call("slice_copy.Tensor_out", x, axis, start, end, 1, out=out)

    def write(self, rows: Value, into: Value, at: Value | int) -> None:
        """In place, along the second of four axes."""
        self.call("llama::update_cache.out", rows, into, at, out=self.unread)

    def scatter(self, rows: Value, into: Value, at: Value | Tensor) -> None:
        """Like `write`, with a place for each row. Of two rows for one place, the later stays."""
        self.call("llama::update_cache_with_indices.out", rows, into, 0, at, out=self.unread)

    @cached_property
    def unread(self) -> Value:
        return self.tensor(1)

    def call(self, operator: str, *args: Any, out: Value) -> Value:
        name = operator if "::" in operator else f"aten::{operator}"
        self._kernel(name, [*args, out, out])  # Once as the out argument, once as the result.
        return out

    def topk(self, x: Value, k: int) -> tuple[Value, Value]:
        values = self.tensor(k)
        indices = self.tensor(k, dtype=torch.int64)
        self._kernel(
            "aten::topk.values", [x, k, 0, True, False, values, indices, [values, indices]]
        )
        return values, indices

    def number(self, operator: str, *args: Any, out: Value | None = None) -> Value:
        """Integer arithmetic, such as `add` or `sym_min`, or a number read from a tensor."""
        out = out or self.value(0)
        name = operator if "::" in operator else f"executorch_prim::{operator}.Scalar"
        self._kernel(name, [*args, out])
        return out

    def assign(self, number: Value, new: Value | int) -> None:
        """Numbers, like kept tensors, last from one call to the next."""
        self.number("add", new, 0, out=number)

    def both(self, one: Value, other: Value) -> Value:
        """Whether both are positive. Programs have no `and`."""
        return self.number("gt", self.number("sym_min", one, other), 0)

    def delegate(self, blob: bytes, args: list[Value]) -> None:
        """Equal subgraphs, such as each layer's attention, share one runtime and its scratch."""
        if blob not in self.blobs:
            self.blobs[blob] = len(self.delegates)
            data = {"location": "SEGMENT", "index": self.container.add_segment(blob)}
            self.delegates.append({"id": "XnnpackBackend", "processed": data, "compile_specs": []})
        self._use(args)
        indices = [value.index for value in args]
        self._instruct("DelegateCall", delegate_index=self.blobs[blob], args=indices)

    def fail(self) -> None:
        """End the call with an error. There is no assertion, so a tensor outgrows its bound."""
        self.call("empty.out", [2], None, out=self.unread)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        jump = self.jump_unless(condition, 0)
        yield
        jump["destination_instruction"] = len(self.instructions)

    @contextmanager
    def until(self, counter: Value, limit: Value) -> Iterator[None]:
        """Repeat while `counter`, which the body advances, is below the limit. Once at least."""
        top = len(self.instructions)
        yield
        self.jump_unless(self.number("ge", counter, limit), top)
        for index, (first, last) in self.spans.items():
            if first < top <= last:  # The next round reads it again.
                self.spans[index] = (first, max(last, len(self.instructions)))

    def finish(self, inputs: list[Value], outputs: list[Value]) -> Table:
        self._use(outputs)
        ends = {"inputs": [v.index for v in inputs], "outputs": [v.index for v in outputs]}
        names = [name.partition(".") for name in self.operators]
        return {
            "name": self.name,
            "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
            "values": self.values,
            **ends,
            "chains": [{**ends, "instructions": self.instructions}],
            "operators": [{"name": name, "overload": overload} for name, _, overload in names],
            "delegates": self.delegates,
            "non_const_buffer_sizes": [0, self._plan_memory()] if self.sizes else [0],
        }

    def jump_unless(self, condition: Value, destination: int) -> Table:
        return self._instruct(
            "JumpFalseCall", cond_value_index=condition.index, destination_instruction=destination
        )

    def _plan_memory(self) -> int:
        """Place the largest tensors first, each in the lowest gap that is free for its lifetime."""
        placed: list[tuple[int, int, float, float]] = []
        for index, size in sorted(self.sizes.items(), key=lambda item: -item[1]):
            first, last = self.spans.get(index, (0, 0))
            offset = 0
            for start, end, _, _ in sorted(p for p in placed if p[2] <= last and first <= p[3]):
                if offset + size <= start:
                    break
                offset = max(offset, end)
            placed.append((offset, offset + size, first, last))
            high, low = divmod(offset, 2**32)
            allocation = {"memory_id": 1, "memory_offset_low": low, "memory_offset_high": high}
            self.values[index]["val"]["allocation_info"] = allocation
        for alias, index in self.aliases.items():
            allocation = self.values[index]["val"]["allocation_info"]
            self.values[alias]["val"]["allocation_info"] = allocation
        return max(end for _, end, _, _ in placed)

    def _argument(self, item: Any) -> Value:
        """Kernels only read the numbers that they are given as they stand, so those are shared."""
        if not isinstance(item, int | float | None):
            return self.value(item)
        key = (type(item), item)
        if key not in self.literals:
            self.literals[key] = self.value(item)
        return self.literals[key]

    def _add(self, kind: str, **table: Any) -> Value:
        self.values.append(union("val", kind, **table))
        return Value(len(self.values) - 1)

    def _tensor(self, shape: tuple[int, ...], dtype: torch.dtype, **table: Any) -> Value:
        order = list(range(len(shape)))
        kind = SCALAR_TYPES[dtype]
        added = self._add("Tensor", scalar_type=kind, sizes=shape, dim_order=order, **table)
        return Value(added.index, shape, dtype)

    def _use(self, values: list[Value]) -> None:
        now = len(self.instructions)
        for value in values:
            index = self.viewed.get(value.index, value.index)
            first, last = self.spans.get(index, (now, now))
            self.spans[index] = (first, max(last, now))

    def _kernel(self, name: str, args: list[Any]) -> None:
        if name not in self.operators:
            self.operators.append(name)
        values = [self._argument(arg) for arg in args]
        self._use(values)
        indices = [value.index for value in values]
        self._instruct("KernelCall", op_index=self.operators.index(name), args=indices)

    def _instruct(self, kind: str, **table: Any) -> Table:
        self.instructions.append(union("instr_args", kind, **table))
        added: Table = self.instructions[-1]["instr_args"]
        return added
