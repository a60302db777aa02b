"""Load an embedding model, reranker or classifier, and refuse one that does not load exactly."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from edgeproof.checkpoint.adapter import merge_into_encoder
from edgeproof.checkpoint.beside import holds_update
from edgeproof.checkpoint.encoding import activation_of
from edgeproof.checkpoint.files import MODEL_WEIGHTS
from edgeproof.checkpoint.load import SAME_SAVE, check_finite, config_of
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.tensors import check_fit, read_tensors
from edgeproof.errors import InputError
from edgeproof.records.encoding import TAGGER, Encoding, Step

UNUSED = "pooler."
"""sentence-transformers does not read a base model's pooler, so a save may lack it."""


class Dense(nn.Module):
    """sentence-transformers' module of this name, with its names for the weights."""

    def __init__(self, settings: dict[str, Any], activation: str) -> None:
        super().__init__()
        sizes = (settings["in_features"], settings["out_features"])
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        self.activation = activation
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)


class Normalize(nn.Module):
    """To a length of 1."""


class Encoder(nn.Module):
    """The weights, in fp32. `edgeproof.encoders.forward` says what is done with them."""

    def __init__(self, model: PreTrainedModel, steps: list[nn.Module], encoding: Encoding) -> None:
        super().__init__()
        self.model = model
        self.steps = nn.ModuleList(steps)
        self.encoding = encoding
        self.names = {module: name for name, module in self.named_modules()}

    @property
    def config(self) -> PreTrainedConfig:
        return self.model.config


def load_encoder(checkpoint: Checkpoint, limit: int) -> Encoder:
    """`limit` is the job's, which may be under the model's own."""
    assert checkpoint.encoding
    encoding = checkpoint.encoding.but(limit=limit)
    steps = [_step(checkpoint, step) for step in encoding.steps]
    encoder = Encoder(_transformer(checkpoint, encoding), steps, encoding)
    check_finite(checkpoint.name, encoder)
    return encoder.eval().requires_grad_(False)


def _transformer(checkpoint: Checkpoint, encoding: Encoding) -> PreTrainedModel:
    config = config_of(checkpoint)
    classes = transformers.MODEL_MAPPING
    if not encoding.pooling:
        labels = encoding.labels or ("LABEL_0",)
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = checkpoint.json_file("config.json").get("problem_type")
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if encoding.kind == TAGGER:
        classes = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    if type(config) not in classes:
        raise InputError(f"{checkpoint.name}: transformers has no such {config.model_type} model.")
    # Whoever trains a decoder's adapter gives it one.
    config.pad_token_id = checkpoint.json_file("config.json").get(
        "pad_token_id", config.pad_token_id
    )

    full = checkpoint.full
    tensors = read_tensors(full)
    model, report = classes[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        ignore_mismatched_sizes=True,  # So that they are reported, by name, below.
        output_loading_info=True,
    )
    wrong = {key: shape for key, shape, _ in report["mismatched_keys"]}
    random = {key for key in (*wrong, *report["missing_keys"]) if not key.startswith(UNUSED)}
    if not encoding.pooling:
        random |= {key for key in report["missing_keys"] if key.startswith(UNUSED)}
    # Another task's head is left behind. Another layer is not.
    extra = [key for key in report["unexpected_keys"] if any(map(str.isdecimal, key.split(".")))]
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    advice = SAME_SAVE
    beside = full.adapter_beside
    if beside and not holds_update(model, beside):
        model, _ = merge_into_encoder(model, beside)
    if checkpoint.base:
        model, replaced = merge_into_encoder(model, checkpoint)
        random -= replaced
        advice = "Training made those anew: list their modules in modules_to_save, and train again."
    found = {key: wrong[key] for key in random & wrong.keys()}
    found |= {key: tensors[key].shape if key in tensors else () for key in extra}
    check_fit(checkpoint.name, found, {key: shapes[key] for key in random}, advice)
    return model


def _step(checkpoint: Checkpoint, step: Step) -> nn.Module:
    if step.kind == "Normalize":
        return Normalize()
    settings = checkpoint.json_file(f"{step.folder}/config.json")
    module: nn.Module
    if step.kind == "Dense":
        path = settings.get("activation_function", "torch.nn.Tanh")
        module = Dense(settings, activation_of(checkpoint, path))
    else:
        module = nn.LayerNorm(settings["dimension"])
    tensors = {key.removeprefix("norm."): x for key, x in _weights(checkpoint, step).items()}
    check_fit(
        f"{checkpoint.name}: {step.folder}",
        {key: tensor.shape for key, tensor in tensors.items()},
        {key: tensor.shape for key, tensor in module.state_dict().items()},
        SAME_SAVE,
    )
    module.load_state_dict(tensors)
    return module


def _weights(checkpoint: Checkpoint, step: Step) -> dict[str, Tensor]:
    names = (f"{step.folder}/{name}" for name in MODEL_WEIGHTS)
    name = next(filter(checkpoint.file, names))
    holder = checkpoint if name in checkpoint.digests else checkpoint.full
    return read_tensors(holder.but(weights={name: 0}))
