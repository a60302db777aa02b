"""Choose each matrix's layout from a scheme's ladder, and count what the choice costs."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations

from edgeproof.config.recipe import DEFAULT_BITS_PER_WEIGHT, Recipe
from edgeproof.graph.nodes import EmbedPosition, Graph, Linear, Norm
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.limits import check_room
from edgeproof.quantize.rotation import BLOCK
from edgeproof.quantize.store import table_name
from edgeproof.quantize.units import Unit, units_of

Choice = dict[str, Layout]
"""By the matrix's name."""
Costs = dict[str, dict[Layout, float]]
"""The KL that a matrix adds in each layout."""
BLOCKS = "blocks"
ROTATION_ROOM = 300
"""What the nodes of one rotation take, in floats."""
ODD_SHARE = 0.1
"""If more of the weights than this do not fit the recipe's groups, it is the wrong recipe."""


def remainder_layout(head: Layout) -> Layout:
    return head.but(groups=())


@dataclass(frozen=True)
class Matrix:
    weight: str
    rows: int
    width: int
    ladder: tuple[Layout, ...]
    """The layouts that it may take, narrowest first."""
    part: str = BLOCKS

    def bits(self, layout: Layout) -> float:
        return self.rows * self.width * layout.bits_per_weight(self.width)


@dataclass(frozen=True)
class Ceiling:
    block_bits: float = math.inf
    mb: float = math.inf


@dataclass(frozen=True)
class Step:
    names: tuple[str, ...]
    start: Layout
    end: Layout
    gain: float
    bits: float


class Allocation:
    def __init__(self, graph: Graph, scheme: Scheme) -> None:
        self.graph, self.scheme = graph, scheme
        *units, self.head = units_of(graph)
        self._check_groups(units)
        self.units = [unit for unit in units if _fitting(scheme.ladder, unit.width)]
        self.matrices = {
            layer.name: Matrix(
                layer.weight, layer.shape[0], unit.width, _fitting(scheme.ladder, unit.width)
            )
            for unit in self.units
            for layer in unit.layers
        }
        self.weights = max(1, sum(each.rows * each.width for each in self.matrices.values()))
        self.tables = self._tables()
        self.matrices |= {name: table for name, table in self.tables.items() if table.ladder}

    @property
    def smallest(self) -> Choice:
        return {name: matrix.ladder[0] for name, matrix in self.matrices.items()}

    def pin(self, choice: Choice) -> None:
        for name, layout in choice.items():
            self.matrices[name] = replace(self.matrices[name], ladder=(layout,))

    def block_bits(self, choice: Choice) -> float:
        blocks = ((self.matrices[name], layout) for name, layout in choice.items())
        return sum(matrix.bits(layout) for matrix, layout in blocks if matrix.part == BLOCKS)

    def sizes_mb(self, choice: Choice) -> dict[str, float]:
        scheme, graph = self.scheme, self.graph
        float_bits = 32 if scheme.float_type == "float32" else 16
        bits = {BLOCKS: self.block_bits(choice)}
        for name, table in self.tables.items():
            size: float = table.rows * table.width * (16 if scheme.half_head else float_bits)
            size = table.bits(choice[name]) if table.ladder else size
            if scheme.head and name == graph.head.name:
                size += table.bits(remainder_layout(scheme.head))
            bits[table.part] = bits.get(table.part, 0) + size
        room = scheme.bytes_per_node * len(graph.nodes) + scheme.bytes_per_token * graph.vocabulary
        bits["rest"] = self._floats() * float_bits + 8 * room
        return {name: count / 8e6 for name, count in bits.items()}

    def ceiling(self, recipe: Recipe) -> Ceiling:
        """What the recipe does not let any choice exceed."""
        least = self.smallest
        check_room(recipe, self.block_bits(least) / self.weights, self.sizes_mb(least))
        bits = (recipe.bits_per_weight or math.inf) * self.weights
        return Ceiling(bits, recipe.max_size or math.inf)

    def usual(self) -> Ceiling:
        """What to fill when the recipe sets none."""
        if self.scheme.usual_mb:
            return Ceiling(mb=self.scheme.usual_mb(self.graph))
        return Ceiling(block_bits=DEFAULT_BITS_PER_WEIGHT * self.weights)

    def spare(self, choice: Choice, ceiling: Ceiling) -> tuple[float, float]:
        """The bits that the blocks, and the whole file, could still grow by."""
        size = sum(self.sizes_mb(choice).values())
        return ceiling.block_bits - self.block_bits(choice), (ceiling.mb - size) * 8e6

    def climb(self, costs: Costs, choice: Choice, ceiling: Ceiling, ratio: float = 0) -> Choice:
        """Widen what gains most for each bit, until the cost is `ratio` of what it is now."""
        choice, (in_blocks, in_all) = dict(choice), self.spare(choice, ceiling)
        excess = (1 - ratio) * sum(cost[choice[name]] for name, cost in costs.items())
        for step in sorted(self._steps(costs), key=lambda step: -step.gain / step.bits):
            block_bits = step.bits * (self.matrices[step.names[0]].part == BLOCKS)
            fits = block_bits <= max(in_blocks, 0) and step.bits <= in_all
            if fits and excess > 0 and choice[step.names[0]] == step.start:
                choice |= dict.fromkeys(step.names, step.end)
                in_blocks, in_all = in_blocks - block_bits, in_all - step.bits
                excess -= step.gain
        return choice

    def _steps(self, costs: Costs) -> list[Step]:
        together: list[tuple[str, ...]] = [(name,) for name in self.matrices]
        if self.scheme.fused:
            together = [tuple(layer.name for layer in unit.layers) for unit in self.units]
            together += [(name,) for name in self.tables]
        steps = []
        for names in (names for names in together if names[0] in costs):
            matrices = [self.matrices[name] for name in names]
            for start, end in combinations(matrices[0].ladder, 2):
                gain = sum(costs[name][start] - costs[name][end] for name in names)
                bits = sum(matrix.bits(end) - matrix.bits(start) for matrix in matrices)
                steps.append(Step(names, start, end, gain, bits))
        return steps

    def _check_groups(self, units: list[Unit]) -> None:
        sizes = Counter[int]()
        for unit in units:
            sizes[unit.width] += unit.width * sum(layer.shape[0] for layer in unit.layers)
        odd = [width for width, _ in sizes.most_common() if not self.scheme.low.fits(width)]
        if sum(sizes[width] for width in odd) > ODD_SHARE * sizes.total():
            self.scheme.low.group_for(odd[0])

    def _tables(self) -> dict[str, Matrix]:
        """The head and the tables of tokens. Those that stay float have no ladder."""
        graph, scheme, head = self.graph, self.scheme, self.graph.head
        ladder = (*scheme.smaller_tables, scheme.table) if scheme.table else ()
        lookup = (scheme.lookup, *ladder[-1:]) if scheme.lookup else ladder[-1:]
        tables = {}
        for node in graph.tables:
            (width,), first = node.shape, node is graph.embedding
            layouts = _fitting(ladder, width) if first else _fitting(lookup, width)[:1]
            part = "embedding" if first else "other tables"
            tables[table_name(graph, node)] = Matrix(node.weight, node.rows, width, layouts, part)
        layouts = (scheme.head,) if scheme.head else _fitting(ladder, self.head.width)
        layouts = () if scheme.half_head else layouts
        part = "embedding and head, tied" if graph.tied else "head"
        tables[head.name] = Matrix(head.weight, graph.vocabulary, self.head.width, layouts, part)
        return tables

    def _floats(self) -> int:
        """How many numbers of the layers are not quantised."""
        count, stored = 0, self.matrices | self.tables
        for node in self.graph.nodes:
            width = node.shape[-1]
            count += width * (bool(getattr(node, "bias", None)) + getattr(node, "taps", 0))
            if isinstance(node, Norm):
                count += width
            elif isinstance(node, EmbedPosition):
                count += width * node.rows
            elif isinstance(node, Linear) and node.name not in stored:
                count += width * self.graph.input_shape(node)[0]
        turned = self.units * self.scheme.rotated + [self.head] * self.scheme.rotated_head
        return count + BLOCK**2 * bool(turned) + sum(unit.width + ROTATION_ROOM for unit in turned)


def _fitting(ladder: tuple[Layout, ...], width: int) -> tuple[Layout, ...]:
    return tuple(layout for layout in ladder if layout.fits(width))
