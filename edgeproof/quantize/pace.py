"""Allocate bits so that the file is fast too, in a format whose layouts differ in speed."""

from collections.abc import Mapping

from edgeproof.quantize.allocation import Costs, allocate
from edgeproof.quantize.inventory import Matrix, Part
from edgeproof.quantize.layout import Layout, Seconds
from edgeproof.quantize.size import Choice, SizeLimit, SizeModel

FIRST_PRICE = 0.5
"""What all of the time allowed costs at first, as a share of the KL with no regard to time."""
STEPS = [1 + 0.9**at for at in range(50)]
"""The factors by which a price rises or falls, round after round."""
AIM = 0.99
"""The prices end by swinging around this share, so that some round is within both limits."""
MOST_KL = 1.5
"""Speed is not worth more than so many times the KL."""


def seconds_of(matrix: Matrix, of_weight: Seconds) -> Seconds:
    """A prompt needs the head for its last token alone, and other tables are only looked up in."""
    in_blocks = matrix.part == Part.BLOCKS
    return Seconds(
        prefill=matrix.size * of_weight.prefill * in_blocks,
        decode=matrix.size * of_weight.decode * (in_blocks or matrix.is_head),
    )


def total(each: list[Seconds]) -> Seconds:
    return Seconds(sum(one.prefill for one in each), sum(one.decode for one in each))


def allocate_at_pace(sizes: SizeModel, costs: Costs, start: Choice, limit: SizeLimit) -> Choice:
    """As `allocate`, with prices on time that keep the scheme's pace for a file of that size."""
    closest = allocate(sizes, costs, start, limit)
    scheme = sizes.scheme
    if not scheme.pace or not costs:
        return closest
    pace = scheme.pace(sizes.inventory, scheme.half_head, sizes.total_mb(closest))

    def shares(name: str, layout: Layout) -> list[float]:
        """Of the time that is allowed for a prompt's token, and for a new one."""
        seconds = seconds_of(sizes.matrices[name], pace.of_weight[layout])
        return [used / allowed for used, allowed in zip(seconds, pace.limit, strict=True)]

    times = {name: {each: shares(name, each) for each in sizes.layouts[name]} for name in start}

    def used_by(choice: Choice) -> list[float]:
        used = zip(*(times[name][layout] for name, layout in choice.items()), strict=True)
        return list(map(sum, used))

    def kl_of(choice: Choice) -> float:
        return sum(cost[choice[name]] for name, cost in costs.items())

    if max(used_by(closest)) <= 1:
        return closest
    prices = [FIRST_PRICE * kl_of(closest)] * len(pace.limit)
    fast = []
    for step in STEPS:
        choice = allocate(sizes, _priced(costs, times, prices), start, limit)
        used = used_by(choice)
        fast += [choice] if max(used) <= 1 else []
        pairs = zip(prices, used, strict=True)
        prices = [price * step if share > AIM else price / step for price, share in pairs]
    paced = min(fast, key=kl_of, default=closest)
    return paced if kl_of(paced) <= MOST_KL * kl_of(closest) else closest


def _priced(
    costs: Costs, times: Mapping[str, Mapping[Layout, list[float]]], prices: list[float]
) -> Costs:
    def price(shares: list[float]) -> float:
        return sum(share * each for share, each in zip(shares, prices, strict=True))

    return {
        name: {layout: kl + price(times[name][layout]) for layout, kl in by_layout.items()}
        for name, by_layout in costs.items()
    }
