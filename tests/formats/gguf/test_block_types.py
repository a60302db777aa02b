"""llama.cpp's block types: their bytes, their grids in a source, and the choice between them."""

import pytest
import torch
from edgeproof_llama import gguf

from edgeproof.config.recipe import Recipe
from edgeproof.formats.gguf import block_types as types
from edgeproof.formats.gguf.blocks import pack
from edgeproof.formats.gguf.mixtures import mixture_mb, pace_at
from edgeproof.formats.gguf.scheme import scheme_of
from edgeproof.quantize.allocation import allocate
from edgeproof.quantize.gptq import Factor, gptq
from edgeproof.quantize.grid import on_grid
from edgeproof.quantize.pace import allocate_at_pace, seconds_of, total
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.size import SizeModel
from tests.quantize.shapes import GRANITE, SMOLLM2, random_costs

every_type = pytest.mark.parametrize("layout", types.NAMES, ids=types.NAMES.values())


def weights(rows=16):
    weight = torch.randn(rows, 512, generator=torch.Generator().manual_seed(0))
    weight[1] = 0
    weight[2, :256] = weight[2, :256].abs() + 1
    return weight


def as_llama_cpp_reads(matrix):
    kind = gguf.GGMLQuantizationType[types.NAMES[matrix.layout]]
    return torch.from_numpy(gguf.dequantize(pack(matrix).numpy(), kind))


@every_type
def test_blocks_hold_the_integers_exactly(layout):
    weight = weights()
    plain = round_to(weight, layout)
    searched = round_to(weight, layout, torch.ones(512))
    for matrix in (plain, searched, searched.divided(torch.linspace(0.3, 3, len(weight)))):
        assert torch.equal(as_llama_cpp_reads(matrix), matrix.dequantize())
    assert 8 * pack(plain).shape[1] == 512 * layout.bits_per_weight(512)
    errors = [(each.dequantize() - weight).std() for each in (searched, plain)]
    assert errors[0] <= errors[1] < 2 * 2.0**-layout.bits


@every_type
def test_gptq_lowers_the_outputs_error(layout):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(1024, 64, generator=generator) @ torch.randn(64, 512, generator=generator)
    weight = weights()
    fitted = gptq(weight, Factor.of(x.T @ x / len(x)), layout, search=True)
    rounded = round_to(weight, layout, torch.ones(512))
    errors = [(x @ (as_llama_cpp_reads(each) - weight).T).norm() for each in (fitted, rounded)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("name", ["Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_a_grid_of_two_levels_is_found_again_in_bf16(name):
    layout = getattr(types, name)
    weight = weights(64)
    source = as_llama_cpp_reads(round_to(weight, layout, torch.rand(512))).bfloat16()
    assert (on_grid(source, layout).dequantize() - source).norm() < 0.004 * weight.norm()
    assert on_grid(weight, layout) is None


@pytest.mark.parametrize(
    ("inventory", "mixture", "mb"),
    [
        (SMOLLM2, "Q4_K_M", 103.5),
        (GRANITE, "Q4_K_M", 233.19),
        (GRANITE, "IQ4_XS", 218.02),
        (GRANITE, "Q3_K_M", 204.53),
    ],
)
def test_a_mixture_is_as_large_as_llama_quantizes_matrices(inventory, mixture, mb):
    assert mixture_mb(mixture, inventory, half_head=False) == pytest.approx(mb, abs=0.05)


def test_the_allocation_gives_up_some_kl_to_be_as_fast_as_the_mixture():
    recipe = Recipe.model_validate("gguf-q4")
    sizes = SizeModel(GRANITE, scheme_of(recipe))
    costs = random_costs(sizes, lambda layout: 4 ** -layout.bits_per_weight(1024))
    limit = sizes.first_limit(recipe)
    allowed = pace_at(GRANITE, False, limit.mb).limit

    def is_fast(choice):
        each = [seconds_of(sizes.matrices[name], types.SECONDS[choice[name]]) for name in choice]
        return total(each).prefill <= allowed.prefill and total(each).decode <= allowed.decode

    closest = allocate(sizes, costs, sizes.narrowest, limit)
    paced = allocate_at_pace(sizes, costs, sizes.narrowest, limit)
    assert (is_fast(closest), is_fast(paced)) == (False, True)
    assert sizes.total_mb(paced) <= limit.mb
    kls = [sum(costs[name][choice[name]] for name in choice) for choice in (closest, paced)]
    assert kls[0] < kls[1] < 1.5 * kls[0]
