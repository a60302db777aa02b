"""Choose each matrix's layout: spend bits where they lower the KL most."""

from dataclasses import dataclass
from itertools import combinations

from edgeproof.quantize.inventory import Part
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.size import Choice, SizeLimit, SizeModel

Costs = dict[str, dict[Layout, float]]
"""The KL that each matrix adds in each of its layouts."""


@dataclass(frozen=True)
class Upgrade:
    """A move of some matrices from one layout to a wider one."""

    names: tuple[str, ...]
    old: Layout
    new: Layout
    gain: float
    """The KL that it saves."""
    bits: float
    """What it adds to the file."""


def allocate(
    sizes: SizeModel, costs: Costs, start: Choice, limit: SizeLimit, kl_share: float = 0
) -> Choice:
    """`start`, with the upgrades that gain most for each bit.

    It stops when nothing more fits the limit, or the cost is down to `kl_share` of `start`'s.
    """
    choice = dict(start)
    spare_in_blocks, spare_in_file = sizes.spare_bits(choice, limit)
    gain_wanted = (1 - kl_share) * sum(cost[choice[name]] for name, cost in costs.items())
    for upgrade in sorted(_upgrades(sizes, costs), key=lambda each: -each.gain / each.bits):
        if gain_wanted <= 0 or upgrade.gain < 0:
            break
        first = upgrade.names[0]
        block_bits = upgrade.bits if sizes.matrices[first].part == Part.BLOCKS else 0
        fits = block_bits <= max(spare_in_blocks, 0) and upgrade.bits <= spare_in_file
        if fits and choice[first] == upgrade.old:
            choice |= dict.fromkeys(upgrade.names, upgrade.new)
            spare_in_blocks -= block_bits
            spare_in_file -= upgrade.bits
            gain_wanted -= upgrade.gain
    return choice


def _upgrades(sizes: SizeModel, costs: Costs) -> list[Upgrade]:
    """Every move from a layout to any wider one, for the matrices that have costs.

    A later layout comes first, and so wins a tie.
    """
    upgrades = []
    for names in _sharing_a_layout(sizes):
        if names[0] not in costs:
            continue
        for new, old in combinations(reversed(sizes.layouts[names[0]]), 2):
            gain = sum(costs[name][old] - costs[name][new] for name in names)
            bits = sum(sizes.bits(name, new) - sizes.bits(name, old) for name in names)
            if bits:
                upgrades.append(Upgrade(names, old, new, gain, bits))
    return upgrades


def _sharing_a_layout(sizes: SizeModel) -> list[tuple[str, ...]]:
    """The matrices' names, in the groups that must be upgraded together."""
    if not sizes.scheme.fused:
        return [(name,) for name in sizes.matrices]
    units = [tuple(matrix.name for matrix in unit.matrices) for unit in sizes.units]
    return units + [(table.name,) for table in sizes.inventory.tables]
