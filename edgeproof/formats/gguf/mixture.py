"""Choose block types where no error has been measured, counting all layers' matrices alike."""

import math
from dataclasses import dataclass
from itertools import pairwise

from edgeproof.config.recipe import GgufRecipe, Recipe
from edgeproof.formats.gguf.blocks import Q4_0, Q5_0, Q6_K, Q8_0
from edgeproof.formats.gguf.sizes import NODE_BYTES, TOKEN_BYTES, head_of, q4_k_m_bits
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.limits import check_room

Layouts = dict[str, Layout]
HEAD_SHARE = 1 / 3
"""The head counts for this share of all the others."""


@dataclass(frozen=True)
class Mixture:
    matrices: dict[str, tuple[int, int]]
    """Rows and width, by their names in the file."""
    other_bytes: list[int]
    vocabulary: int

    def layouts(self, recipe: Recipe) -> Layouts:
        """A matrix that has none stays in fp16."""
        head = head_of(self.matrices)
        rounded = [
            name for name in self.matrices if name != head or recipe.of(GgufRecipe).head_bits < 16
        ]
        if recipe.bits == 8:
            return dict.fromkeys(rounded, Q8_0)
        chosen = dict.fromkeys(rounded, Q4_0)
        room, steps = self._room(recipe, chosen), []
        for name in rounded:
            width = self.matrices[name][1]
            ladder = [each for each in (Q4_0, Q5_0, Q6_K, Q8_0) if each.fits(width)]
            weight = HEAD_SHARE * len(chosen) if name == head else 1
            for low, high in pairwise(ladder):
                extra = self._bits(name, high) - self._bits(name, low)
                steps.append((weight * (4**-low.bits - 4**-high.bits) / extra, extra, name, high))
        closed = set()
        for _, extra, name, layout in sorted(steps, key=lambda step: -step[0]):
            limits = ["file", *(["blocks"] if name.startswith("blk.") else [])]
            if name in closed or any(room[limit] < extra for limit in limits):
                closed.add(name)
                continue
            chosen[name] = layout
            room |= {limit: room[limit] - extra for limit in limits}
        return chosen

    def bits_per_weight(self, layouts: Layouts) -> float:
        return self.sizes_mb(layouts)["blocks"] * 8e6 / max(self._block_weights, 1)

    def sizes_mb(self, layouts: Layouts) -> dict[str, float]:
        bits = {name: self._bits(name, layouts.get(name)) for name in self.matrices}
        blocks = sum(count for name, count in bits.items() if name.startswith("blk."))
        entries = NODE_BYTES * (len(bits) + len(self.other_bytes))
        return {
            "blocks": blocks / 8e6,
            "embedding and head": (sum(bits.values()) - blocks) / 8e6,
            "rest": (sum(self.other_bytes) + entries + TOKEN_BYTES * self.vocabulary) / 1e6,
        }

    @property
    def _block_weights(self) -> int:
        return sum(math.prod(each) for name, each in self.matrices.items() if "blk." in name)

    def _bits(self, name: str, layout: Layout | None) -> float:
        rows, width = self.matrices[name]
        return rows * width * (layout.bits_per_weight(width) if layout else 16)

    def _room(self, recipe: Recipe, least: Layouts) -> dict[str, float]:
        """The bits that the file and its blocks may add."""
        sizes, lowest = self.sizes_mb(least), self.bits_per_weight(least)
        check_room(recipe, lowest, sizes)
        if not recipe.max_size and not recipe.bits_per_weight:
            used = sum(self._bits(name, least.get(name)) for name in self.matrices)
            usual = q4_k_m_bits(self.matrices, half_head=recipe.of(GgufRecipe).head_bits == 16)
            return {"file": usual - used, "blocks": math.inf}
        return {
            "file": ((recipe.max_size or math.inf) - sum(sizes.values())) * 8e6,
            "blocks": ((recipe.bits_per_weight or math.inf) - lowest) * self._block_weights,
        }
