"""Choose block types where no error has been measured, counting all layers' matrices alike."""

import math
from dataclasses import dataclass
from itertools import pairwise

from edgeproof.config.recipe import Recipe
from edgeproof.formats.gguf.blocks import Q4_0, Q5_0, Q6_K, Q8_0
from edgeproof.formats.gguf.sizes import NODE_BYTES, TOKEN_BYTES, q4_k_m_bits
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
        if recipe.bits == 8:
            return dict.fromkeys(self.matrices, Q8_0)
        chosen = dict.fromkeys(self.matrices, Q4_0)
        room = self._room(recipe, chosen)
        head = "output.weight" if "output.weight" in chosen else "token_embd.weight"
        steps = []
        for name, (_, width) in self.matrices.items():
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
        bits = {name: self._bits(name, layout) for name, layout in layouts.items()}
        blocks = sum(count for name, count in bits.items() if name.startswith("blk."))
        entries = NODE_BYTES * (len(layouts) + len(self.other_bytes))
        return {
            "blocks": blocks / 8e6,
            "embedding and head": (sum(bits.values()) - blocks) / 8e6,
            "rest": (sum(self.other_bytes) + entries + TOKEN_BYTES * self.vocabulary) / 1e6,
        }

    @property
    def _block_weights(self) -> int:
        return sum(math.prod(each) for name, each in self.matrices.items() if "blk." in name)

    def _bits(self, name: str, layout: Layout) -> float:
        rows, width = self.matrices[name]
        return rows * width * layout.bits_per_weight(width)

    def _room(self, recipe: Recipe, least: Layouts) -> dict[str, float]:
        """The bits that the file and its blocks may add."""
        sizes, lowest = self.sizes_mb(least), self.bits_per_weight(least)
        check_room(recipe, lowest, sizes)
        if not recipe.max_size and not recipe.bits_per_weight:
            used = sum(self._bits(name, layout) for name, layout in least.items())
            return {"file": q4_k_m_bits(self.matrices) - used, "blocks": math.inf}
        return {
            "file": ((recipe.max_size or math.inf) - sum(sizes.values())) * 8e6,
            "blocks": ((recipe.bits_per_weight or math.inf) - lowest) * self._block_weights,
        }
