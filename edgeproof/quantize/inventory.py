"""A model's matrices, by their shapes alone. A graph, a model's modules or its config gives one."""

from dataclasses import dataclass
from enum import StrEnum

MIN_WIDTH = 32
MIN_ROWS = 16
NODES_PER_MATRIX = 3
"""About how many operations a decoder has for each product, for a model that has no graph."""


class Part(StrEnum):
    """What a matrix is for. The values name the sizes in a manifest."""

    BLOCKS = "blocks"
    EMBEDDING = "embedding"
    HEAD = "head"
    TIED = "embedding and head, tied"
    OTHER_TABLES = "other tables"


@dataclass(frozen=True)
class Matrix:
    name: str
    """What its integers are stored under."""
    weight: str
    """The name of its parameter in the source."""
    rows: int
    width: int
    part: Part = Part.BLOCKS
    experts: int = 1
    """Above 1, its columns are those of so many experts, side by side."""
    observed: bool = True
    """False if no forward pass shows its inputs, as for one that a format's converter makes."""

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def expert_width(self) -> int:
        """The columns of one expert. No group of weights may span two."""
        return self.width // self.experts

    @property
    def is_head(self) -> bool:
        return self.part in (Part.HEAD, Part.TIED)

    @property
    def is_embedding(self) -> bool:
        return self.part in (Part.EMBEDDING, Part.TIED)

    @property
    def is_tiny(self) -> bool:
        """Whether it is like a router or a gate, which saves little and is easily spoiled."""
        narrow = self.expert_width < MIN_WIDTH
        return narrow or self.rows < MIN_ROWS or self.rows * MIN_WIDTH <= self.expert_width

    @property
    def layer(self) -> int | None:
        """The index of its block, if its name has one."""
        return layer_in(self.name)


@dataclass(frozen=True)
class Unit:
    """Matrices that read the same input, such as q, k and v.

    They share a Hessian and an AWQ scale, and servers such as vLLM fuse them into one.
    """

    matrices: tuple[Matrix, ...]
    reused: bool = False
    """Whether a forward pass multiplies by them more than once."""

    @property
    def first(self) -> Matrix:
        return self.matrices[0]

    @property
    def width(self) -> int:
        return self.first.width

    @property
    def widens(self) -> bool:
        """Whether its matrices together have more outputs than inputs."""
        return sum(matrix.rows for matrix in self.matrices) > self.width


@dataclass(frozen=True)
class Inventory:
    units: tuple[Unit, ...]
    """The blocks' matrices, in order of execution."""
    tables: tuple[Matrix, ...]
    """The embedding, any other tables of tokens, and the head. A tied pair is one matrix."""
    unquantized: tuple[Matrix, ...]
    """The blocks' matrices that stay in floating point in every format."""
    floats: int
    """How many other numbers it has: norms, biases, convolutions and learned positions."""
    nodes: int
    """How many operations a file must describe."""
    vocabulary: int

    @property
    def blocks(self) -> list[Matrix]:
        return [matrix for unit in self.units for matrix in unit.matrices]

    @property
    def head(self) -> Matrix:
        return next(table for table in self.tables if table.is_head)

    @property
    def head_units(self) -> list[Unit]:
        """The head as a unit. An encoder has none."""
        return [Unit((table,)) for table in self.tables if table.is_head]

    @property
    def embedding(self) -> Matrix:
        return next(table for table in self.tables if table.is_embedding)


def layer_in(name: str) -> int | None:
    """The first number in a dotted name, as in `model.layers.3.mlp` or `blk.3.ffn_up`."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)
