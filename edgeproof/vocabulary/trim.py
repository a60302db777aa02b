"""Write the checkpoint that has only some of a model's tokens."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.meta_model import meta_model
from edgeproof.vocabulary.pieces import Pieces
from edgeproof.vocabulary.settings import FILES, renumbered


def write_trimmed(
    model: PreTrainedModel, pieces: Pieces, kept: Sequence[int], sidecars: Path, folder: Path
) -> None:
    """Id i of the new model is `kept[i]`. `sidecars` is the folder of the whole model's."""
    model.save_pretrained(folder, state_dict=_tensors(model, kept))
    shutil.copytree(sidecars, folder, dirs_exist_ok=True)
    pieces.only(kept).save(str(folder / "tokenizer.json"))
    for name in FILES:
        write_json(folder / name, renumbered(read_json(sidecars / name), kept))


def _tensors(model: PreTrainedModel, kept: Sequence[int]) -> dict[str, Tensor]:
    """Whatever the new config makes shorter is indexed by token: tables, a head, its bias."""
    config = type(model.config).from_dict(renumbered(model.config.to_dict(), kept))
    smaller = meta_model(type(model), config).state_dict()
    ids = torch.tensor(kept)
    stored = model.get_input_embeddings().weight.dtype
    made = dict[int, Tensor]()

    def cut(name: str, tensor: Tensor) -> Tensor:
        for axis, size in enumerate(smaller[name].shape):
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, ids[:size])
        # Norms and the like were widened when they were loaded.
        narrow = tensor.to(stored) if tensor.is_floating_point() else tensor
        return narrow if narrow is tensor or torch.equal(narrow.to(tensor), tensor) else tensor

    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        if id(tensor) not in made:  # A tied head stays tied.
            made[id(tensor)] = cut(name, tensor.data)
    return {name: made[id(tensor)] for name, tensor in tensors.items()}
