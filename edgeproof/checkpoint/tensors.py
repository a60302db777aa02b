"""A checkpoint's tensors under the text model's names, and what is wrong when they do not fit."""

import os
import pickle
import re
from collections.abc import Mapping, Sequence

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.errors import InputError

WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|module)\."
    r"|^pretrained_model\."
)
"""What torch.compile, FSDP, activation checkpointing, DDP and TRL put into names."""
VALUE_HEAD = re.compile(r"(?<![^.])v_head\.")
"""Of reinforcement learning."""
SHOWN = 3

Shapes = Mapping[str, Sequence[int]]


def read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Memory-mapped, and without a value head."""
    tensors: dict[str, Tensor] = {}
    for name in checkpoint.weights:
        try:
            stored = load_state_dict(checkpoint.folder / name, weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"{checkpoint.name}: {name} holds more than tensors, and pickled code is never "
                "run. Save the model as safetensors."
            ) from None
        except (RuntimeError, EOFError) as error:
            raise InputError(
                f"{checkpoint.name}: {name} is truncated or damaged ({error}). Copy it again."
            ) from None
        if not isinstance(stored, dict) or not all(isinstance(x, Tensor) for x in stored.values()):
            raise InputError(
                f"{checkpoint.name}: {name} is not a model's tensors by name, and may be a "
                "trainer's whole state. Save the model with save_pretrained()."
            )
        tensors |= stored
    return {WRAPPER.sub("", key): x for key, x in tensors.items() if not VALUE_HEAD.search(key)}


def unwrapped(tensors: dict[str, Tensor], stem: str) -> dict[str, Tensor]:
    """Without the attributes under which a trainer held the model. `stem` is the model's own."""
    shared = os.path.commonprefix([name.split(".")[:-2] for name in tensors])
    depth = max((at for at, part in enumerate(shared) if part == stem), default=len(shared))
    return {name.split(".", depth)[-1]: x for name, x in tensors.items()}


def check_fit(name: str, found: Shapes, expected: Shapes, advice: str) -> None:
    """Refuse the tensors that are in one of the two alone, or differ in shape."""
    wrong = sorted(k for k in found if k in expected and list(found[k]) != list(expected[k]))
    lacking = sorted(expected.keys() - found.keys())
    extra = sorted(found.keys() - expected.keys())
    faults = {
        "has the wrong shape for": [
            f"{key} is {list(found[key])}, expected {list(expected[key])}" for key in wrong
        ],
        "lacks": [f"{key} {list(expected[key])}" for key in lacking],
        "has no place for": [f"{key} {list(found[key])}" for key in extra],
    }
    lines = [
        f"{fault} {len(each)} tensor(s): {_first_few(each)}"
        for fault, each in faults.items()
        if each
    ]
    if not lines:
        return
    if any(0 in found[key] for key in wrong):
        advice = (
            "Empty tensors are the placeholders of DeepSpeed ZeRO-3 or FSDP, saved without being "
            "gathered. Run the checkpoint's zero_to_fp32.py, or save again with "
            "stage3_gather_16bit_weights_on_model_save or FULL_STATE_DICT."
        )
    elif any(len(found[key]) == 1 < len(expected[key]) for key in wrong):
        advice = "Flat tensors are one process's shard under FSDP. Save with FULL_STATE_DICT."
    raise InputError(f"{name} " + ". It ".join(lines) + f". {advice}")


def _first_few(tensors: list[str]) -> str:
    shown = "; ".join(tensors[:SHOWN])
    return f"{shown}; …" if len(tensors) > SHOWN else shown
