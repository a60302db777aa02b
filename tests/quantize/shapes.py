"""The matrices of published models, and made-up costs for them."""

import torch

from edgeproof.quantize.inventory import Inventory, Matrix, Part, Unit


def inventory_of(width, keys, inner, layers, vocabulary):
    shapes = {"self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width)}
    shapes |= {"self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width)}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    shapes |= {"mlp.down_proj": (width, inner)}
    units = tuple(
        Unit((Matrix(f"model.layers.{at}.{name}", "", *shape),))
        for at in range(layers)
        for name, shape in shapes.items()
    )
    table = Matrix("lm_head", "", vocabulary, width, Part.TIED)
    return Inventory(units, (table,), (), 0, 0, vocabulary=0)


SMOLLM2 = inventory_of(576, 192, 1536, 30, 49152)
GRANITE = inventory_of(1024, 256, 2048, 28, 100352)
GEMMA = inventory_of(640, 256, 2048, 18, 262144)


def random_costs(sizes, error_of):
    """Each matrix has a sensitivity of its own to `error_of(layout)`."""
    generator = torch.Generator().manual_seed(0)
    costs = {}
    for name, layouts in sizes.layouts.items():
        sensitivity = float(torch.randn((), generator=generator).exp()) * sizes.matrices[name].size
        costs[name] = {each: sensitivity * error_of(each) for each in layouts}
    return costs
