"""Quantise a model that has no graph, by what hooks see of its linear layers."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgeproof.checks.divergence import compare, summary
from edgeproof.config.recipe import DEFAULT_BITS_PER_WEIGHT, Recipe
from edgeproof.formats.fallback.layers import Experts
from edgeproof.quantize.calibration import split
from edgeproof.quantize.gptq import Factor, gptq
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.limits import allowed_share, check_kl, check_room
from edgeproof.quantize.rounding import Quantized, round_activations, round_to
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import Layer, Quantization

NARROWEST, WIDEST = 16, 4096
"""A narrower layer stays in fp32. GPTQ takes a wider one, such as all experts', in parts."""
HESSIAN_BYTES, BITS_A_ROUND, SENSITIVITY_ROWS, MOST_BITS = 2**30, 0.75, 6, 9

Linears = dict[str, nn.Linear]


def quantize_layers(
    model: Any, weights: Weights, scheme: Scheme, recipe: Recipe, rows: Tensor | None
) -> Quantization:
    """Each layer has `scheme.low` or 8 bits. Matrices are stored under their modules' names."""
    assert scheme.high
    assert scheme.table
    layers, tables = _blocks(model.float()), _tables(model)
    for name, module in tables.items():
        weights.put_matrix(name, round_to(module.weight, scheme.table))
    choices = {name: round_to(layer.weight, scheme.high) for name, layer in layers.items()}
    fitting = {name: each for name, each in layers.items() if scheme.low.fits(each.in_features)}
    low = _low(model, fitting, scheme.low, recipe, rows) if recipe.bits < 8 else {}
    count = sum(layer.weight.numel() for layer in layers.values())
    sizes = _fixed_mb(model, layers, tables)
    least = _bits(choices | low)
    check_room(recipe, least / count, {"blocks": least / 8e6, **sizes})
    room = ((recipe.max_size or math.inf) - sum(sizes.values())) * 8e6 / count
    ceiling = min(room, recipe.bits_per_weight or MOST_BITS)
    costs = _costs(model, fitting, low, split(rows)[0]) if low and rows is not None else {}

    usual = ceiling if recipe.bits_per_weight or recipe.max_size else DEFAULT_BITS_PER_WEIGHT
    allowed, kl = 0 if recipe.max_kl else usual, None
    while True:
        chosen = _within(choices, low, costs, min(allowed, ceiling) * count)
        if rows is None:
            break
        kl, top1 = _held_out(model, layers, chosen, held := split(rows)[1])
        if not costs or allowed >= ceiling or allowed_share(recipe, kl, top1, held.numel()) >= 1:
            break
        allowed = max(allowed, _bits(chosen) / count) + BITS_A_ROUND
    sizes = {"blocks": _bits(chosen) / 8e6, **sizes}
    check_kl(recipe, kl, sizes)

    for name, matrix in chosen.items():
        weights.put_matrix(name, matrix)
    method = "gptq" if rows is not None and "gptq" in recipe.methods else "rounding"
    source = recipe.calibration.name if recipe.calibration else "the model's own samples"
    return Quantization(
        bits_per_weight=_bits(chosen) / count,
        layers=tuple(
            Layer(
                name=n, bits=q.bits, group_size=q.group, method=method if q.bits < 8 else "rounding"
            )
            for n, q in chosen.items()
        ),
        sizes_mb=sizes,
        calibration=None if rows is None else f"{rows.numel()} tokens of {source}",
        held_out_kl=kl,
    )


@contextmanager
def _watching(layers: Linears, see: Callable[[str, Tensor, Tensor], object]) -> Iterator[None]:
    def hook(name: str, module: nn.Module, args: Any, y: Tensor) -> None:
        see(name, args[0], y)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield


def _logits(model: Any, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits
    return logits


def _blocks(model: Any) -> Linears:
    """Those that are called, but for routers, whose rounding would choose other experts."""
    routed = {each.count for each in model.modules() if isinstance(each, Experts)}
    found = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear
        and layer is not model.get_output_embeddings()
        and min(layer.weight.shape) >= NARROWEST
        and not (layer.out_features in routed and name.endswith(("gate", "router")))
    }
    called: Linears = {}
    with _watching(found, lambda name, x, y: called.setdefault(name, found[name])):
        _logits(model, torch.arange(3)[None])
    return called


def _tables(model: Any) -> dict[str, Any]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: module for name, module in model.named_modules() if module in ends}


def _fixed_mb(model: Any, layers: Linears, tables: dict[str, Any]) -> dict[str, float]:
    distinct = {module.weight for module in tables.values()}
    quantised = distinct | {layer.weight for layer in layers.values()}
    rest = sum(each.nbytes for each in model.parameters() if each not in quantised)
    rows = sum(each.numel() + 8 * len(each) for each in distinct)
    return {"embedding and head": rows / 1e6, "rest": (rest + 4000 * len(layers)) / 1e6}


def _bits(matrices: dict[str, Quantized]) -> float:
    return sum(q.values.numel() * q.bits + 8 * q.scales.nbytes for q in matrices.values())


def _low(
    model: Any, layers: Linears, layout: Layout, recipe: Recipe, rows: Tensor | None
) -> dict[str, Quantized]:
    if rows is None or "gptq" not in recipe.methods:
        return {name: round_to(layer.weight, layout) for name, layer in layers.items()}
    matrices, search = {}, "search" in recipe.methods
    widest = WIDEST - WIDEST % layout.groups[0]
    for name, hessians in _hessians(model, layers, split(rows)[0], widest):
        pairs = zip(layers[name].weight.split(widest, 1), hessians, strict=True)
        parts = [gptq(part, Factor.of(hessian), layout, search) for part, hessian in pairs]
        values, scales = (
            torch.cat([getattr(q, k) for q in parts], 1) for k in ("values", "scales")
        )
        matrices[name] = replace(parts[0], values=values, scales=scales)
    return matrices


def _hessians(
    model: Any, layers: Linears, rows: Tensor, widest: int
) -> Iterator[tuple[str, list[Tensor]]]:
    """The rows are run once for as many layers as fit in memory."""
    waiting, found = dict(layers), dict[str, list[Tensor]]()

    def add(name: str, x: Tensor, y: Tensor) -> None:
        for hessian, part in zip(found[name], x.flatten(0, -2).split(widest, 1), strict=True):
            hessian.addmm_(part.T, part)

    while waiting:
        found.clear()
        while waiting and sum(h.nbytes for each in found.values() for h in each) < HESSIAN_BYTES:
            parts = waiting.pop(name := next(iter(waiting))).weight.split(widest, 1)
            found[name] = [torch.zeros(part.shape[1], part.shape[1]) for part in parts]
        with _watching({name: layers[name] for name in found}, add):
            for some in rows.split(2):
                model.base_model(input_ids=some, use_cache=False)
        yield from found.items()


def _costs(
    model: Any, layers: Linears, low: dict[str, Quantized], rows: Tensor
) -> dict[str, float]:
    """The KL that each layer's rounding adds, to second order, by the Fisher information."""
    costs, generator = dict.fromkeys(low, 0.0), torch.Generator().manual_seed(0)

    def see(name: str, x: Tensor, y: Tensor) -> None:
        change = F.linear(x.detach(), low[name].dequantize() - layers[name].weight)

        def weigh(gradient: Tensor) -> None:
            costs[name] += float((gradient * change).sum(-1).square().sum())

        y.requires_grad_().register_hook(weigh)

    with torch.enable_grad(), _watching(layers, see):
        for row in rows[:SENSITIVITY_ROWS].split(1):
            logits = _logits(model, row)[0]
            drawn = logits.detach().softmax(-1).multinomial(1, generator=generator)[:, 0]
            F.cross_entropy(logits, drawn, reduction="sum").backward()
    return costs


def _within(
    high: dict[str, Quantized], low: dict[str, Quantized], costs: dict[str, float], bits: float
) -> dict[str, Quantized]:
    """The layers that gain most for each weight take 8 bits, while they fit."""
    chosen = high | low
    spare = bits - _bits(chosen)
    for name in sorted(costs, key=lambda name: -costs[name] / low[name].values.numel()):
        if (extra := _bits({name: high[name]}) - _bits({name: low[name]})) <= spare:
            chosen[name], spare = high[name], spare - extra
    return chosen


def _held_out(
    model: Any, layers: Linears, chosen: dict[str, Quantized], rows: Tensor
) -> tuple[float, float]:
    """The KL and the top-1 agreement."""

    def rounded(name: str, module: nn.Linear, args: Any, y: Tensor) -> Tensor:
        return F.linear(round_activations(args[0]), chosen[name].dequantize(), module.bias)

    scores = []
    for some in rows.split(2):
        expected = _logits(model, some).flatten(0, 1)
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(rounded, name)))
            pairs = zip(expected, _logits(model, some).flatten(0, 1), strict=True)
        scores += [compare(p, q, 0, None) for p, q in pairs]
    found = summary(scores)
    return found["kl"], found["top1"]
