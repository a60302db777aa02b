"""Read a checkpoint's `Encoding` from its settings, as sentence-transformers reads them."""

import json
from typing import Any

from pydantic import ValidationError
from safetensors import safe_open

from edgeproof.checkpoint import hub
from edgeproof.checkpoint.files import MODEL_WEIGHTS, MODULES
from edgeproof.checkpoint.kind import DECODERS, ENCODERS, kind_of_source
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.errors import InputError
from edgeproof.records.encoding import CLASSIFIER, EMBEDDER, RERANKER, TAGGER, Encoding

Settings = dict[str, Any]

POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""As older saves have the modes, in the order in which their vectors are joined."""
STEPS = ("Dense", "LayerNorm", "Normalize")
ACTIVATIONS = {
    "Identity": "none",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "Sigmoid": "sigmoid",
}
UNSUPPORTED = ("query_length", "document_length", "query_expansion", "processing_kwargs")
COUNTED_FROM_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")
"""These number their positions from one past the padding token's id."""
LAST_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def encoding_of(checkpoint: Checkpoint) -> Encoding | None:
    """None for a model that writes text."""
    kind = kind_of_source(checkpoint)
    if not kind:
        return None
    _check_family(checkpoint)
    try:
        keys = _modules(checkpoint) if kind in (EMBEDDER, RERANKER) else _head(checkpoint, kind)
        keys = {"kind": kind} | keys
        if keys["kind"] in (EMBEDDER, RERANKER):
            keys |= _model_settings(checkpoint, keys["kind"])
        return Encoding(limit=_limit(checkpoint, keys["kind"]), **keys)
    except (ValidationError, TypeError, KeyError, ValueError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{checkpoint.name}: its labels or its sentence-transformers settings are not valid "
            f"({cause}). Load it, and save it again."
        ) from None


def warnings_of(checkpoint: Checkpoint, encoding: Encoding) -> tuple[str, ...]:
    if encoding.kind == EMBEDDER and not checkpoint.file(MODULES):
        return (
            f"{checkpoint.name} has no {MODULES}, so its vector is the mean of its tokens', as in "
            "sentence-transformers.",
        )
    if encoding.labels[:1] == ("LABEL_0",):
        return (
            f"{checkpoint.name} has no names for its labels. Give them as id2label, in a "
            "config.json beside its weights.",
        )
    return ()


def first_position(model_type: str, pad_id: int | None) -> int:
    """The row of the table of positions that a text's first token takes."""
    return 1 + (1 if pad_id is None else pad_id) if model_type in COUNTED_FROM_PADDING else 0


def activation_of(checkpoint: Checkpoint, path: str) -> str:
    """Our name for the class that a setting names. Nothing is imported for it."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in ACTIVATIONS:
        raise _refusal(
            checkpoint, f"has the activation {path}, not one of {', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[name]


def _refusal(checkpoint: Checkpoint, fault: str) -> InputError:
    return InputError(f"{checkpoint.name} cannot be converted: it {fault}.")


def _check_family(checkpoint: Checkpoint) -> None:
    family = checkpoint.full.json_file("config.json").get("model_type")
    if family not in (*ENCODERS, *DECODERS):
        raise InputError(
            f"{checkpoint.name} embeds, ranks or classifies, and its model type is {family}. "
            f"Such models are converted for these types: {', '.join((*ENCODERS, *DECODERS))}."
        )
    if family == "deberta-v2":
        _check_deberta(checkpoint, checkpoint.full.json_file("config.json"))


def _check_deberta(checkpoint: Checkpoint, config: Settings) -> None:
    """Only v3's own arrangement of attention is written."""
    kinds = config.get("pos_att_type") or ""
    is_usual = "c2p" in kinds and "p2c" in kinds and config.get("relative_attention")
    has_more = config.get("conv_kernel_size") or config.get("embedding_size") not in (
        None,
        config.get("hidden_size"),
    )
    if not is_usual or not config.get("share_att_key") or has_more:
        raise _refusal(checkpoint, "is a DeBERTa with other layers than version 3's")


def _limit(checkpoint: Checkpoint, kind: str) -> int:
    config = checkpoint.text_config()
    tokenizer = checkpoint.json_file("tokenizer_config.json")
    positions = config.get("max_position_embeddings") or 512
    positions -= first_position(config["model_type"], config.get("pad_token_id"))
    limit = tokenizer.get("model_max_length") or tokenizer.get("max_len") or positions
    if kind in (EMBEDDER, RERANKER):
        limit = checkpoint.json_file("sentence_bert_config.json").get("max_seq_length") or limit
    return int(min(limit, positions))


def _modules(checkpoint: Checkpoint) -> Settings:
    """The pooling, and what follows it."""
    path = checkpoint.file(MODULES)
    if not path:
        return {"pooling": ("mean",)}
    listed = []
    for module in json.loads(path.read_bytes()):
        library, _, name = module["type"].rpartition(".")
        is_known = name in ("Transformer", "Pooling", "Dropout", *STEPS)
        if not is_known or library.partition(".")[0] != "sentence_transformers":
            raise _refusal(checkpoint, f"has the module {module['type']}")
        if name != "Dropout":
            listed.append((name, module["path"]))
    names = [name for name, _ in listed]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(STEPS):
        raise _refusal(checkpoint, f"has the modules {', '.join(names)}, and no Pooling second")
    steps = [{"kind": name, "folder": folder} for name, folder in listed[2:]]
    for step in steps:
        _check_step(checkpoint, **step)
    return {"pooling": _pooling(checkpoint, listed[1][1]), "steps": steps}


def _module_settings(checkpoint: Checkpoint, folder: str) -> Settings:
    name = f"{folder}/config.json"
    if not checkpoint.file(name):
        raise InputError(f"{checkpoint.name} lacks {name}, which {MODULES} needs. Copy it too.")
    return checkpoint.json_file(name)


def _check_step(checkpoint: Checkpoint, kind: str, folder: str) -> None:
    if kind == "Normalize":
        return
    settings = _module_settings(checkpoint, folder)
    if not any(checkpoint.file(f"{folder}/{name}") for name in MODEL_WEIGHTS):
        raise InputError(f"{checkpoint.name} lacks the weights in {folder}. Copy them too.")
    if settings.get("module_input_name") not in (None, "sentence_embedding"):
        raise _refusal(checkpoint, f"applies {folder} to {settings['module_input_name']}")
    activation_of(checkpoint, settings.get("activation_function", "torch.nn.Tanh"))


def _pooling(checkpoint: Checkpoint, folder: str) -> tuple[str, ...]:
    settings = _module_settings(checkpoint, folder)
    modes = settings.get("pooling_mode") or [
        mode for key, mode in POOLING_KEYS.items() if settings.get(key)
    ]
    modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
    if not set(modes) <= set(POOLING_KEYS.values()):
        raise _refusal(checkpoint, f"pools by {', '.join(modes)}")
    prompts = checkpoint.json_file("config_sentence_transformers.json").get("prompts") or {}
    if settings.get("include_prompt") is False and any(prompts.values()):
        raise _refusal(checkpoint, "leaves prompts out of its pooling, which no runtime does")
    return modes


def _model_settings(checkpoint: Checkpoint, kind: str) -> Settings:
    """The prompts, and all else that sentence-transformers does around its modules."""
    transformer = checkpoint.json_file("sentence_bert_config.json")
    for key in filter(transformer.get, UNSUPPORTED):
        raise _refusal(checkpoint, f"has {key} in sentence_bert_config.json")
    if "message" in (transformer.get("modality_config") or {}):
        raise _refusal(checkpoint, "reads each text through a chat template, which no runtime does")
    settings = checkpoint.json_file("config_sentence_transformers.json")
    prompts = {name: text for name, text in (settings.get("prompts") or {}).items() if text}
    default = settings.get("default_prompt_name")
    keys = {
        "lower_case": bool(transformer.get("do_lower_case")),
        "prompts": prompts,
        "default_prompt": default if default in prompts else None,
    }
    if kind == EMBEDDER:
        return keys | {"dimensions": settings.get("truncate_dim")}
    config = checkpoint.json_file("config.json")
    path = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    activation = activation_of(checkpoint, path)
    if activation not in ("none", "sigmoid"):
        raise _refusal(checkpoint, f"turns its scores by {path}")
    return keys | {"activation": activation}


def _head(checkpoint: Checkpoint, kind: str) -> Settings:
    """The labels. A model with one score for a text is a reranker."""
    labels = _labels(checkpoint)
    problem = checkpoint.json_file("config.json").get("problem_type")
    if kind == TAGGER:
        return {"labels": labels, "activation": "softmax"}
    if problem == "multi_label_classification":
        return {"labels": labels, "activation": "sigmoid"}
    if len(labels) == 1:
        return {"kind": RERANKER}
    if problem == "regression":
        raise _refusal(checkpoint, f"is a regression with {len(labels)} outputs")
    return {"kind": CLASSIFIER, "labels": labels, "activation": "softmax"}


def _labels(checkpoint: Checkpoint) -> tuple[str, ...]:
    config = checkpoint.json_file("config.json")
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    count = _adapters_outputs(checkpoint) or len(names) or config.get("num_labels") or 2
    if len(names) != count:  # They are those of an adapter's base, or there are none.
        return tuple(f"LABEL_{index}" for index in range(count))
    return tuple(names[index] for index in range(count))


def _adapters_outputs(checkpoint: Checkpoint) -> int | None:
    """peft saves no config.json, so only the head's shape tells how many labels there are."""
    names = [name for name in checkpoint.weights if name.endswith(".safetensors")]
    if not checkpoint.base or not names:
        return None
    if checkpoint.revision and not (checkpoint.folder / names[0]).exists():
        hub.fetch(checkpoint.name, checkpoint.revision, names[:1])
    with safe_open(checkpoint.folder / names[0], "numpy") as file:
        heads = [key for key in file.keys() if key.endswith(LAST_LAYERS)]  # noqa: SIM118
        shapes = [file.get_slice(key).get_shape() for key in heads if "pre_classifier" not in key]
    return shapes[0][0] if shapes else None
