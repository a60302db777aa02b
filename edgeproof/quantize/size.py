"""The size of a model's file for any choice of layouts. `plan` and the allocation both use it."""

import math
from collections import Counter
from dataclasses import dataclass

from edgeproof.config.recipe import DEFAULT_BITS_PER_WEIGHT, Recipe
from edgeproof.errors import InputError, UnmetLimit
from edgeproof.quantize.inventory import Inventory, Matrix, Part
from edgeproof.quantize.layout import FLOAT_BITS, ROTATION_BLOCK, Layout, Scheme

Choice = dict[str, Layout]
"""A layout for each quantised matrix, by its name."""

BITS_PER_MB = 8e6
REST = "rest"
ROTATION_FLOATS = 300
"""What the nodes of one rotation take, counted as floats."""
MAX_UNFIT_SHARE = 0.1
"""If more of the weights than this do not fit a `group_size`, it is the wrong one."""


def rounded_up(figure: float) -> float:
    """To three significant digits, for a limit that must not be under it."""
    decimals = 2 - math.floor(math.log10(figure))
    return float(round(math.ceil(round(figure * 10**decimals, 6)) / 10**decimals, decimals))


def _growing(layouts: tuple[Layout, ...], width: int) -> tuple[Layout, ...]:
    """Those that are smaller than all later ones. In a short row, one fp32 scale is not.

    Two of one size both stay if their blocks differ, since their inputs are rounded differently.
    """

    def is_needless(layout: Layout, later: Layout) -> bool:
        saved = later.bits_per_weight(width) - layout.bits_per_weight(width)
        return saved < 0 or (saved == 0 and layout.block == later.block)

    return tuple(
        layout
        for at, layout in enumerate(layouts)
        if not any(is_needless(layout, later) for later in layouts[at + 1 :])
    )


@dataclass(frozen=True)
class SizeLimit:
    block_bits: float = math.inf
    """For all of the blocks' quantised matrices."""
    mb: float = math.inf
    """For the model's file."""


class SizeModel:
    def __init__(self, inventory: Inventory, scheme: Scheme) -> None:
        if scheme.two_stage_head and not scheme.two_stage_head.fits(inventory.head.width):
            scheme = scheme.but(two_stage_head=None)
        self.inventory = inventory
        self.scheme = scheme
        self.matrices: dict[str, Matrix] = {}
        """Those that the scheme can quantise."""
        self.layouts: dict[str, tuple[Layout, ...]] = {}
        """What each of them may take, narrowest first."""
        for matrix in (*inventory.blocks, *inventory.tables):
            layouts = self._layouts_for(matrix)
            if layouts:
                self.matrices[matrix.name] = matrix
                self.layouts[matrix.name] = layouts
        self.units = [unit for unit in inventory.units if unit.first.name in self.matrices]

    @property
    def narrowest(self) -> Choice:
        return {name: layouts[0] for name, layouts in self.layouts.items()}

    @property
    def widest(self) -> Choice:
        return {name: layouts[-1] for name, layouts in self.layouts.items()}

    @property
    def has_choices(self) -> bool:
        return any(len(layouts) > 1 for layouts in self.layouts.values())

    @property
    def block_weights(self) -> int:
        return sum(matrix.size for unit in self.units for matrix in unit.matrices)

    def pin(self, choice: Choice) -> None:
        """Leave these matrices no other layout."""
        for name, layout in choice.items():
            self.layouts[name] = (layout,)

    def keep_8_bits(self, recipe: Recipe) -> None:
        """Pin an 8-bit recipe's matrices at 8 bits, unless its `max_size` needs narrower ones."""
        if recipe.bits == 8 and self.total_mb(self.widest) <= self.hard_limit(recipe).mb:
            self.pin(self.widest)

    def bits(self, name: str, layout: Layout) -> float:
        """What one matrix takes in a layout."""
        matrix = self.matrices[name]
        return matrix.size * layout.bits_per_weight(matrix.width)

    def block_bits(self, choice: Choice) -> float:
        blocks = [name for name in choice if self.matrices[name].part == Part.BLOCKS]
        return sum(self.bits(name, choice[name]) for name in blocks)

    def bits_per_weight(self, choice: Choice) -> float:
        """The mean over the blocks' quantised weights, scales included."""
        return self.block_bits(choice) / max(self.block_weights, 1)

    def sizes_mb(self, choice: Choice) -> dict[str, float]:
        """The size of each `Part` that the model has, and of the rest."""
        bits = {Part.BLOCKS.value: self.block_bits(choice)}
        for table in self.inventory.tables:
            bits[table.part.value] = bits.get(table.part.value, 0) + self._table_bits(table, choice)
        bits[REST] = self._rest_bits()
        return {part: count / BITS_PER_MB for part, count in bits.items()}

    def total_mb(self, choice: Choice) -> float:
        return sum(self.sizes_mb(choice).values())

    def download_mb(self, choice: Choice) -> float:
        """The file, with all that an app downloads beside it."""
        return self.total_mb(choice) + self.scheme.side_bytes / 1e6

    def spare_bits(self, choice: Choice, limit: SizeLimit) -> tuple[float, float]:
        """How many bits the blocks, and the whole file, could still grow by."""
        in_blocks = limit.block_bits - self.block_bits(choice)
        in_file = (limit.mb - self.total_mb(choice)) * BITS_PER_MB
        return in_blocks, in_file

    def hard_limit(self, recipe: Recipe) -> SizeLimit:
        """What the recipe lets no choice exceed."""
        block_bits = (recipe.bits_per_weight or math.inf) * max(self.block_weights, 1)
        return SizeLimit(block_bits, (recipe.max_size or math.inf) - self.scheme.side_bytes / 1e6)

    def first_limit(self, recipe: Recipe) -> SizeLimit:
        """What the allocation fills at first: the recipe's limit, or else the format's default."""
        if recipe.bits != 4 or recipe.bits_per_weight or recipe.max_size:
            return self.hard_limit(recipe)
        if self.scheme.default_mb:
            return SizeLimit(mb=self.scheme.default_mb(self.inventory, self.scheme.half_head))
        return SizeLimit(block_bits=DEFAULT_BITS_PER_WEIGHT * self.block_weights)

    def expected_mb(self, recipe: Recipe) -> float:
        """The size of a file that fills `first_limit`. It grows further if its KL needs that."""
        limit = self.first_limit(recipe)
        block_bits = max(limit.block_bits, self.block_bits(self.narrowest))
        excess_bits = max(self.block_bits(self.widest) - block_bits, 0)
        largest = self.total_mb(self.widest) - excess_bits / BITS_PER_MB
        filled = max(min(largest, limit.mb), self.total_mb(self.narrowest))
        return min(filled, self.hard_limit(recipe).mb)

    def check(self, recipe: Recipe) -> None:
        """Refuse a recipe whose groups do not fit the model, or whose limits nothing can meet."""
        self.check_groups(recipe)
        self.check_bits(recipe)
        least = self.download_mb(self.narrowest)
        if recipe.max_size and recipe.max_size < least:
            message = f"{self.too_small(recipe)} Allow more:"
            raise UnmetLimit(message, {"max_size": rounded_up(least)}, at_fewest_bits=True)

    def check_groups(self, recipe: Recipe) -> None:
        """Without a `group_size`, layers that do not fit take a wider type, unless none fits."""
        narrowest = self.scheme.plainest
        weights_by_width = Counter[int]()
        for matrix in self.inventory.blocks:
            weights_by_width[matrix.expert_width] += matrix.size
        unfit = [width for width, _ in weights_by_width.most_common() if not narrowest.fits(width)]
        unfit_weights = sum(weights_by_width[width] for width in unfit)
        if recipe.group_size and unfit_weights > MAX_UNFIT_SHARE * weights_by_width.total():
            narrowest.check_fits(unfit[0])
        if unfit and not self.units:
            raise InputError(
                f"{recipe.format} stores quantised weights in blocks, and none of its sizes "
                f"divides this model's width, {unfit[0]}. Use an ExecuTorch recipe, or one that "
                "does not quantise."
            )

    def check_bits(self, recipe: Recipe) -> None:
        fewest = self.bits_per_weight(self.narrowest)
        if recipe.bits_per_weight and recipe.bits_per_weight < round(fewest, 6):
            raise UnmetLimit(
                f"bits_per_weight: {recipe.bits_per_weight:g} cannot be met. With the fewest bits "
                f"in every layer, scales bring it to {rounded_up(fewest):g}. Allow that:",
                {"bits_per_weight": rounded_up(fewest)},
            )

    def too_small(self, recipe: Recipe, about: bool = False) -> str:
        """The sentences that say what the least download takes. `about` is for an estimate."""
        sizes = self.sizes_mb(self.narrowest)
        sizes["tokenizer and configs"] = self.scheme.side_bytes / 1e6
        parts = "; ".join(f"{part} {size:.3g}" for part, size in sizes.items() if size)
        tokens = f" and {self.inventory.vocabulary:,} tokens" if recipe.vocabulary else ""
        least = f"{'about ' if about else ''}{rounded_up(self.download_mb(self.narrowest)):g}"
        return (
            f"max_size: {recipe.max_size:g} MB cannot be met. With the fewest bits in every "
            f"layer{tokens}, the download takes {least} MB ({parts})."
        )

    def notes(self, recipe: Recipe, choice: Choice) -> list[str]:
        """Sentences on the matrices that have more bits, or fewer, than the recipe's name says."""
        notes = []
        blocks = self.inventory.blocks
        unfit = [each for each in blocks if not self.scheme.plainest.fits(each.expert_width)]
        if unfit:
            widths = " or ".join(map(str, sorted({each.expert_width for each in unfit})))
            kinds = {
                f"{choice[each.name].bits} bits" if each.name in choice else "floating point"
                for each in unfit
            }
            notes.append(
                f"{len(unfit)} of {len(blocks)} matrices have a width, {widths}, that the "
                f"format's blocks do not fit. They are kept in {' or '.join(sorted(kinds))}."
            )
        narrowed = sum(layout.bits < 8 for layout in choice.values())
        if recipe.bits == 8 and self.has_choices and narrowed:
            notes.append(
                f"To fit {recipe.max_size:g} MB, {narrowed} of {len(choice)} matrices have fewer "
                "than 8 bits."
            )
        return notes

    def _layouts_for(self, matrix: Matrix) -> tuple[Layout, ...]:
        scheme = self.scheme

        def fitting(layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
            return tuple(layout for layout in layouts if layout.fits(matrix.expert_width))

        if matrix.part == Part.BLOCKS:
            return _growing(fitting(scheme.blocks), matrix.width)
        if matrix.part == Part.OTHER_TABLES:
            layouts = fitting(scheme.other_tables)
            return layouts if scheme.allocates_other_tables else layouts[:1]
        if matrix.is_head and scheme.half_head:
            return ()
        if matrix.is_head and scheme.two_stage_head:
            return (scheme.two_stage_head,)
        return _growing(fitting(scheme.tables), matrix.width)

    @property
    def _unfit_bits(self) -> int:
        return FLOAT_BITS[self.scheme.unfit_type or self.scheme.float_type]

    def _table_bits(self, table: Matrix, choice: Choice) -> float:
        scheme = self.scheme
        if table.name not in choice:
            return table.size * (16 if scheme.half_head else self._unfit_bits)
        bits = self.bits(table.name, choice[table.name])
        if table.is_head and scheme.remainder:
            bits += self.bits(table.name, scheme.remainder)
        return bits

    def _rest_bits(self) -> float:
        inventory = self.inventory
        scheme = self.scheme
        unfit = [matrix for matrix in inventory.blocks if matrix.name not in self.matrices]
        floats = inventory.floats + self._rotation_floats()
        floats += len(scheme.head_columns) * inventory.vocabulary
        floats += sum(matrix.size for matrix in inventory.unquantized)
        unfit_bits = self._unfit_bits * sum(matrix.size for matrix in unfit)
        overhead_bytes = scheme.bytes_per_node * inventory.nodes
        overhead_bytes += scheme.bytes_per_token * inventory.vocabulary
        return floats * FLOAT_BITS[scheme.float_type] + unfit_bits + 8 * overhead_bytes

    def _rotation_floats(self) -> int:
        """One Hadamard matrix, and a gain for each input that is rotated or smoothed."""
        widths = []
        if self.scheme.rotated:
            widths += [unit.width for unit in self.units if unit.first.experts == 1]
        if self.scheme.rotated_head:
            widths.append(self.inventory.head.width)
        if not widths:
            return sum(unit.width for unit in self.units) if self.scheme.smoothed else 0
        return ROTATION_BLOCK**2 + sum(width + ROTATION_FLOATS for width in widths)
