"""Tell whether the whole model that lies beside an adapter is its base, or the merge of the two.

A LoRA's update is all but orthogonal to the weights that it was trained on. So the projection of
the weights on the update is 0 in the base and 1 in the merge, up to a noise that can be measured.
"""

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from edgeproof.checkpoint.adapter import lora_factors
from edgeproof.checkpoint.files import ADAPTER_CONFIG
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.source import BASE
from edgeproof.errors import InputError

STANDARD_ERRORS = 3


def holds_update(model: PreTrainedModel, adapter: Checkpoint) -> bool:
    """Whether the adapter is merged into this model already. Raises where that cannot be told."""
    share, error = update_share(model, adapter)
    for merged in (False, True):
        if abs(share - merged) + STANDARD_ERRORS * error < 0.5:
            return merged
    raise InputError(
        f"{adapter.name} holds a whole model beside an adapter, and its weights do not show "
        f"whether the adapter is merged into them. If they are the base, name {adapter.name} "
        f"itself with {BASE}. If they are the merge, name the real base there, or move "
        f"{ADAPTER_CONFIG} out of the folder."
    )


@torch.no_grad()
def update_share(model: PreTrainedModel, adapter: Checkpoint) -> tuple[float, float]:
    """How much of the adapter's update the weights hold, and the standard error of that."""
    shares = []
    precisions = []
    for name, (a, b) in lora_factors(model, adapter).items():
        layer = model.get_submodule(name)
        weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).float()
        energy = ((b.T @ b) * (a @ a.T)).sum()  # The squared norm of b @ a.
        if weight.shape == (len(b), a.shape[1]) and energy > 0:
            shares.append(((weight @ a.T) * b).sum() / energy)
            precisions.append(energy / weight.var())
    if not shares:
        return 0.5, torch.inf
    share = torch.stack(shares)
    precision = torch.stack(precisions)
    mean = (share * precision).sum() / precision.sum()
    # Training ties an update to the weights a little, which shows as disagreement between layers.
    between_layers = (precision * (share - mean)).norm() / precision.sum()
    by_chance = precision.sum().rsqrt()
    return float(mean), float(max(between_layers, by_chance))
