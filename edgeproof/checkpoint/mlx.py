"""Undo what mlx-lm's `sanitize` does to a model's tensors, which `mlx_lm.fuse` then saves.

Each step finds its change by names or shapes, and leaves transformers' own layout as it is.
Families that are not listed either have nothing changed, or do not fit and are refused. No step is
general: mlx-lm also turns Falcon-H1's convolutions, but folds its multipliers into the weights.
"""

import re
from collections.abc import Callable

import torch
from safetensors import safe_open
from torch import Tensor

from edgeproof.checkpoint.record import Checkpoint

Tensors = dict[str, Tensor]

CONVOLUTION = re.compile(r".*\.(conv1d|conv\.conv)\.weight")
CENTRED_NORM = re.compile(r"(.*\.(\w+_layernorm|q_norm|k_norm)|(model\.)?norm)\.weight")
"""Qwen3.5's norms that multiply by 1 + weight. The delta rule's own does not."""
GPT2_MATRIX = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")
STACKED_EXPERTS = r"(?:experts\.switch_glu|switch_mlp)"
LFM2_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
ADVICE = (
    "MLX saved it, in a layout that is not undone for this family. "
    "Fine-tune it with transformers or peft instead."
)


def _is_turned(name: str, tensor: Tensor) -> bool:
    """MLX's convolutions are [channels, kernel, 1], and torch's [channels, 1, kernel]."""
    if not CONVOLUTION.fullmatch(name) or tensor.dim() != 3:
        return False
    return tensor.shape[1] > tensor.shape[2] == 1


def _turn_convolutions(tensors: Tensors) -> Tensors:
    return {name: x.mT.contiguous() if _is_turned(name, x) else x for name, x in tensors.items()}


def _centre_norms(tensors: Tensors) -> Tensors:
    """mlx-lm adds the 1 when it turns the convolutions, and nothing else shows that it has."""
    if not any(_is_turned(name, x) for name, x in tensors.items()):
        return tensors
    return {
        name: x.float() - 1 if CENTRED_NORM.fullmatch(name) else x for name, x in tensors.items()
    }


def _join_gates(tensors: Tensors, module: str, joined: str, down: str) -> Tensors:
    """Each `module`'s gate and up matrices become the one `joined`, and its third is renamed."""
    result = dict(tensors)
    for name in tensors:
        found = re.fullmatch(rf"((.*?\.){module}\.)gate_proj\.weight", name)
        if not found:
            continue
        names = [f"{found[1]}{part}_proj.weight" for part in ("gate", "up", "down")]
        if all(each in tensors for each in names):
            gate, up, third = map(result.pop, names)
            result[found[2] + joined] = torch.cat([gate, up], dim=-2)
            result[found[2] + down] = third
    return result


def _join_experts(tensors: Tensors) -> Tensors:
    return _join_gates(tensors, STACKED_EXPERTS, "experts.gate_up_proj", "experts.down_proj")


def _join_granite_mlp(tensors: Tensors) -> Tensors:
    joined = "shared_mlp.input_linear.weight"
    down = "shared_mlp.output_linear.weight"
    return _join_gates(tensors, "mlp", joined, down)


def _rename_lfm2_mlp(tensors: Tensors) -> Tensors:
    pattern = re.compile(rf"(?<=\.feed_forward\.)({'|'.join(LFM2_NAMES)})(?=\.weight)")
    return {pattern.sub(lambda found: LFM2_NAMES[found[0]], name): x for name, x in tensors.items()}


def _transpose_gpt2(tensors: Tensors) -> Tensors:
    """One of its matrices is square, so the attention's wide one tells for all."""
    attention = [x for name, x in tensors.items() if name.endswith("c_attn.weight")]
    if not any(x.dim() == 2 and x.shape[0] > x.shape[1] for x in attention):
        return tensors
    return {
        name: x.T.contiguous() if GPT2_MATRIX.fullmatch(name) else x for name, x in tensors.items()
    }


STEPS: dict[str, tuple[Callable[[Tensors], Tensors], ...]] = {
    "gemma4_text": (_join_experts,),
    "gpt2": (_transpose_gpt2,),
    "granitemoe": (_join_experts,),
    "granitemoehybrid": (_turn_convolutions, _join_experts, _join_granite_mlp),
    "lfm2": (_turn_convolutions,),
    "lfm2_moe": (_turn_convolutions, _join_experts, _rename_lfm2_mlp),
    "mamba": (_turn_convolutions,),
    "mamba2": (_turn_convolutions,),
    "mixtral": (_join_experts,),
    "qwen2_moe": (_join_experts,),
    "qwen3_5_moe_text": (_centre_norms, _turn_convolutions, _join_experts),
    "qwen3_5_text": (_centre_norms, _turn_convolutions),
    "qwen3_moe": (_join_experts,),
    "qwen3_next": (_centre_norms, _turn_convolutions, _join_experts),
}
"""By the text model's type, in order."""


def from_mlx(tensors: Tensors, model_type: str) -> Tensors:
    """The tensors in transformers' layout."""
    for step in STEPS.get(model_type, ()):
        tensors = step(tensors)
    return tensors


def is_other_mlx(checkpoint: Checkpoint, model_type: str) -> bool:
    """Whether MLX saved it, and it is of a family that has no steps here."""
    name = next(iter(checkpoint.weights))
    if model_type in STEPS or not name.endswith(".safetensors"):
        return False
    with safe_open(checkpoint.folder / name, "numpy") as file:
        return (file.metadata() or {}).get("format") == "mlx"
