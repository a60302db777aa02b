"""What rounding would cost at each size of vocabulary, if it takes the bytes that are left."""

from dataclasses import replace

from edgeproof.config.recipe import Recipe
from edgeproof.quantize.allocation import Costs, allocate
from edgeproof.quantize.size import SizeModel


def with_vocabulary(sizes: SizeModel, tokens: int, side_bytes: int) -> SizeModel:
    """The size model of the same network with this many tokens, and so much beside its file."""
    inventory = sizes.inventory
    tables = tuple(replace(table, rows=min(table.rows, tokens)) for table in inventory.tables)
    smaller = replace(inventory, tables=tables, vocabulary=tokens)
    return SizeModel(smaller, sizes.scheme.but(side_bytes=side_bytes))


def rounding_kl(sizes: SizeModel, costs: Costs, recipe: Recipe) -> float | None:
    """The KL that the best choice within the recipe's limits adds. None if no choice is within."""
    limit = sizes.hard_limit(recipe)
    if sizes.total_mb(sizes.narrowest) > limit.mb:
        return None
    choice = allocate(sizes, costs, sizes.narrowest, limit)
    return sum(cost[choice[name]] for name, cost in costs.items())
