"""The config.json that travels with an artifact: the source's own, with what loading changed.

transformers 5 renames and drops keys when it saves a config, and other tools read the old ones.
"""

import json
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from edgeproof.checkpoint.auto_tokenizer import portable
from edgeproof.checkpoint.load import architecture, config_of
from edgeproof.checkpoint.record import Checkpoint

Config = dict[str, Any]

LAYER_KEYS = ("layer_types", "layers_block_type")
MAMBA_HYBRIDS = ("granitemoehybrid", "nemotron_h", "zamba", "zamba2")
MAKERS_LAYER_NAMES = {"full_attention": "attention", "linear_attention": "mamba"}
"""What the makers of those families call their layers. transformers reads either name."""
STALE_KEYS = ("quantization_config", "quantization")


def shipped_config(checkpoint: Checkpoint, model: PreTrainedModel) -> Config:
    """The text model's config. Keys that the source leaves to transformers are spelt out."""
    unchanged = config_of(checkpoint) if checkpoint.encoding else architecture(checkpoint)[1]
    before = _spelt_out(unchanged)
    after = _spelt_out(model.config)
    config = _with_changes(before | _own_keys(checkpoint, model.config), before, after)
    config["model_type"] = model.config.model_type
    config["architectures"] = [type(model).__name__]
    for key in STALE_KEYS:
        config.pop(key, None)
    if config["model_type"] in MAMBA_HYBRIDS:  # A fine-tune was saved through transformers too.
        for key in LAYER_KEYS:
            if config.get(key):
                config[key] = [MAKERS_LAYER_NAMES.get(kind, kind) for kind in config[key]]
    return _strict_json(portable(config), type(model.config))


def _own_keys(checkpoint: Checkpoint, text: PreTrainedConfig) -> Config:
    """What the source's file says of its text model."""
    whole = PreTrainedConfig._decode_special_floats(checkpoint.full.json_file("config.json"))
    if whole["model_type"] == text.model_type:
        return dict(whole)
    return dict(whole.get("text_config") or {})


def _with_changes(config: Config, before: Config, after: Config) -> Config:
    """`config`, with each value that differs between `before` and `after`."""
    changed = dict(config)
    for key, value in after.items():
        if key in before and value == before[key]:
            continue
        nested = [each.get(key) for each in (config, before, after)]
        if all(isinstance(each, dict) for each in nested):
            changed[key] = _with_changes(config[key], before[key], value)
        else:
            changed[key] = value
    return changed


def _spelt_out(config: PreTrainedConfig) -> Config:
    """As transformers 5 saves it, and with the keys that transformers 4 reads instead.

    That ignores `rope_parameters`, and would silently use its own default base.
    """
    keys: Config = config.to_diff_dict()
    keys["tie_word_embeddings"] = getattr(config, "tie_word_embeddings", False)
    keys["torch_dtype"] = keys.get("dtype")
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if config.model_type == "gemma3_text":
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    if "rope_theta" in rope:
        keys["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            keys["rope_scaling"] = rope
    return keys


def _strict_json(config: Config, kind: type) -> Config:
    """JSON has no infinity. A default that holds one is left out, and any other is an object."""
    strict = {}
    for key, value in config.items():
        encoded = PreTrainedConfig._encode_special_floats(value)
        is_default = json.dumps(value) == json.dumps(getattr(kind, key, None), default=repr)
        if json.dumps(encoded) == json.dumps(value) or not is_default:
            strict[key] = encoded
    return strict
