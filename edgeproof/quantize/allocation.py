"""Choose which units get 8 bits, and count what the choice costs."""

import math
from collections.abc import Collection

from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.graph.nodes import Graph, Linear, Norm
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.units import Unit, units_of


def remainder_layout(head: Layout) -> Layout:
    return head.but(groups=())


class Allocation:
    def __init__(self, graph: Graph, scheme: Scheme) -> None:
        self.graph, self.scheme = graph, scheme
        *self.units, self.head = units_of(graph)
        self.weights = sum(unit.size for unit in self.units)

    def layout(self, unit: Unit, promoted: Collection[Unit]) -> Layout:
        return self.scheme.high if self.scheme.high and unit in promoted else self.scheme.low

    def block_bits(self, promoted: Collection[Unit]) -> float:
        return sum(_bits(unit, self.layout(unit, promoted)) for unit in self.units)

    def sizes_mb(self, promoted: Collection[Unit]) -> dict[str, float]:
        scheme, graph = self.scheme, self.graph
        float_bits = 32 if scheme.float_type == "float32" else 16
        table = _bits(self.head, scheme.table) if scheme.table else self.head.size * float_bits
        stages = (scheme.head, remainder_layout(scheme.head)) if scheme.head else ()
        head = sum(_bits(self.head, layout) for layout in stages) or table
        weighted = [node for node in graph.nodes if isinstance(node, Linear | Norm)]
        floats = sum(
            node.shape[-1] * (isinstance(node, Norm) + bool(node.bias)) for node in weighted
        )
        bits = {"blocks": self.block_bits(promoted)}
        bits |= (
            {"embedding and head, tied": head} if graph.tied else {"embedding": table, "head": head}
        )
        bits["rest"] = floats * float_bits + 8 * scheme.bytes_per_node * len(graph.nodes)
        return {name: count / 8e6 for name, count in bits.items()}

    def ceiling(self, recipe: Recipe) -> float:
        """The most bits that the recipe lets the blocks take."""
        least, smallest = self.block_bits(()), sum(self.sizes_mb(()).values())
        ceiling = (recipe.bits_per_weight or math.inf) * self.weights
        if ceiling < least:
            raise InputError(
                f"bits_per_weight: {recipe.bits_per_weight:g} cannot be met. "
                f"With every layer at 4 bits, scales bring it to {least / self.weights:.3g}."
            )
        if recipe.max_size is None:
            return ceiling
        if recipe.max_size < smallest:
            parts = ", ".join(f"{name} {size:.3g}" for name, size in self.sizes_mb(()).items())
            raise InputError(
                f"max_size: {recipe.max_size:g} MB cannot be met. With every layer at 4 bits "
                f"the model takes {smallest * 1.001:.4g} MB ({parts})."
            )
        return min(ceiling, least + (recipe.max_size - smallest) * 8e6)

    def ranked(self, costs: dict[Unit, float]) -> list[Unit]:
        """The units that gain most for each extra bit come first."""
        return sorted(costs, key=lambda unit: -costs[unit] / self._extra_bits(unit))

    def within(self, costs: dict[Unit, float], block_bits: float) -> set[Unit]:
        promoted, spare = set(), block_bits - self.block_bits(())
        for unit in self.ranked(costs):
            if self._extra_bits(unit) <= spare:
                promoted.add(unit)
                spare -= self._extra_bits(unit)
        return promoted

    def reducing(self, costs: dict[Unit, float], promoted: set[Unit], ratio: float) -> set[Unit]:
        """Promote more, until what the 4-bit units cost is `ratio` of what it is now."""
        rest = [unit for unit in self.ranked(costs) if unit not in promoted]
        excess, more = (1 - ratio) * sum(costs[unit] for unit in rest), set(promoted)
        for unit in rest:
            more.add(unit)
            if (excess := excess - costs[unit]) <= 0:
                break
        return more

    def _extra_bits(self, unit: Unit) -> float:
        return _bits(unit, self.layout(unit, [unit])) - _bits(unit, self.scheme.low)


def _bits(unit: Unit, layout: Layout) -> float:
    return unit.size * layout.bits_per_weight(unit.width)
