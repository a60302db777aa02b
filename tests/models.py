"""Tiny random checkpoints of every family, sharp enough that a wrong export shows."""

from copy import deepcopy
from functools import cache

import torch
import transformers as t
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from edgeproof.checkpoint.conv1d import as_linear
from edgeproof.checks.probes import passage

SPECIAL = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
EOS, BOS, END_OF_TURN = 1, 2, 4
VOCABULARY = 384
WINDOW = 16
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}"
    "({{ tool.function.parameters.required | join(', ') }})\n{% endfor %}" + TEMPLATE
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "eos_token_id": EOS,
    "bos_token_id": BOS,
}
HYBRID = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "layer_types": 2 * HYBRID["layer_types"],
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 10 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 128.0,
    "original_max_position_embeddings": 32,
    "llama_4_scaling_beta": 0.5,
}
FAMILIES = {
    "gemma3": ("gemma3_text", HYBRID | {"num_key_value_heads": 1, "query_pre_attn_scalar": 24}),
    "gemma2": (
        "gemma2",
        HYBRID
        | {
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
            "query_pre_attn_scalar": 16,
        },
    ),
    "gemma": ("gemma", {"head_dim": 32, "num_key_value_heads": 4}),
    "cohere2": ("cohere2", HYBRID | {"logit_scale": 0.8}),
    "llama": ("llama", {"tie_word_embeddings": False}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma4": (
        "gemma4_text",
        PER_LAYER
        | {
            "global_head_dim": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "final_logit_softcapping": 8.0,
        },
    ),
    "gemma3n": (
        "gemma3n_text",
        PER_LAYER
        | {
            "vocab_size_per_layer_input": VOCABULARY - 16,
            "laurel_rank": 32,
            "activation_sparsity_pattern": [0.6, 0.0, 0.0, 0.0],
        },
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 16,
        },
    ),
    "phi3": (
        "phi3",
        {
            "hidden_size": 128,
            "head_dim": 32,
            "original_max_position_embeddings": 2048,
            "rope_parameters": LONG_ROPE,
        },
    ),
    "ministral3": ("ministral3", {"rope_parameters": YARN}),
    "gpt2": ("gpt2", {}),
}


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # A trained state lasts for tens of tokens, or more.
            tensor -= 6
        elif name.endswith("layer_scalar"):
            tensor *= 0.8
    return as_linear(model).eval()


def tiny_config(family="gemma3", **changes):
    kind, settings = FAMILIES.get(family, (family, {}))
    return t.AutoConfig.for_model(kind, **deepcopy(SHAPE | settings | changes))


def tiny_model(family="gemma3", seed=0, **changes):
    torch.manual_seed(seed)
    config = tiny_config(family, **changes)
    return randomise(t.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)


@cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([passage("prose")], trainer)
    return tokenizer.to_str()


def save_tokenizer(folder, template=TEMPLATE, bos="<bos>"):
    backend = Tokenizer.from_str(_trained_tokenizer())
    if bos:
        tokens = [(bos, SPECIAL.index(bos))]
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=tokens)
    t.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template=template,
    ).save_pretrained(folder)


def save(model, folder, template=TEMPLATE, bos="<bos>", **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder, template, bos)
    return folder
