"""Tiny random embedding models, rerankers and classifiers, saved as their libraries save them."""

import json
from functools import cache

import tokenizers
import torch
import transformers as t
from safetensors.torch import save_file
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

from edgeproof.checks.probes import passage
from edgeproof.encoders.probes import scripts
from tests.models import randomise
from tests.pieces import scored_pieces, word_pieces

LIMIT = 48
LABELS = ("O", "B-PER", "I-PER", "B-LOC")
SIZES = {
    "vocab_size": 640,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 1,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 0, "eos_token_id": 2}
FAMILIES = {
    "bert": ("wordpiece", {}),
    "distilbert": ("cased", {"hidden_dim": 128}),
    "electra": ("wordpiece", {"embedding_size": 32}),
    "albert": ("unigram", {"embedding_size": 32}),
    "mpnet": ("wordpiece", {}),
    "roberta": ("bytes", {"type_vocab_size": 1}),
    "camembert": ("unigram", {"type_vocab_size": 1}),
    "xlm-roberta": ("unigram", {"type_vocab_size": 1}),
    "deberta-v2": (
        "unigram",
        {
            "relative_attention": True,
            "share_att_key": True,
            "position_biased_input": False,
            "pos_att_type": ["p2c", "c2p"],
            "position_buckets": 16,
            "norm_rel_ebd": "layer_norm",
            "pooler_hidden_size": 64,
        },
    ),
    "modernbert": (
        "bytes",
        {"local_attention": 16, "num_hidden_layers": 3, "classifier_pooling": "mean"}
        | dict.fromkeys(("bos_token_id", "cls_token_id"), 0)
        | dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    ),
    "gemma3_text": (
        "pieces",
        DECODER
        | {
            "use_bidirectional_attention": True,
            "sliding_window": 16,
            "query_pre_attn_scalar": 16,
            "num_hidden_layers": 6,
        },
    ),
    "qwen3": ("closed", DECODER | {"pad_token_id": 2}),
    "qwen2": ("bytes", DECODER),
    "llama": ("bytes", DECODER),
    "mistral": ("bytes", DECODER | {"sliding_window": 16}),
}
CLASSES = {
    "embedder": t.AutoModel,
    "reranker": t.AutoModelForSequenceClassification,
    "classifier": t.AutoModelForSequenceClassification,
    "tagger": t.AutoModelForTokenClassification,
}
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
PROMPTS = {"query": "Find: ", "document": "Text: "}


@cache
def _backend(kind):
    texts = [passage("prose"), passage("code"), *scripts().values()]
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained = {"special_tokens": SPECIAL, "show_progress": False}
    if kind in ("wordpiece", "cased"):
        made.normalizer = normalizers.BertNormalizer(lowercase=kind == "wordpiece")
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        made.decoder = decoders.WordPiece()
        letters = sorted(set(made.normalizer.normalize_str("".join(texts))) - {" ", "\n"})
        # As an English model, it has only the letters of other scripts.
        made.model = word_pieces(made, texts[:2], 600, SPECIAL, letters)
    elif kind == "unigram":
        made.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(tokenizers.Regex(" +"), "removed"), pre_tokenizers.Metaspace()]
        )
        made.decoder = decoders.Metaspace()
        pieces = [*((token, 0) for token in SPECIAL), *scored_pieces(made, texts, 600)]
        made.model = tokenizers.models.Unigram(pieces, unk_id=SPECIAL.index("<unk>"))
    elif kind == "pieces":
        made.model = tokenizers.models.BPE(unk_token="<unk>")
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        made.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=384, **trained))
        made = _as_gemma(made)
    else:
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
        trained["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
        made.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=600, **trained))
    made.add_special_tokens(SPECIAL)
    single, pair = {
        "wordpiece": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        "closed": ("$A </s>", "$A $B </s>"),
    }.get(kind, ("<s> $A </s>", "<s> $A </s> </s> $B </s>"))
    made.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    return made.to_str()


def _as_gemma(made):
    file = json.loads(made.to_str())
    vocabulary = file["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    file["model"]["byte_fallback"] = True
    made = tokenizers.Tokenizer.from_str(json.dumps(file | {"pre_tokenizer": None}))
    made.normalizer = normalizers.Replace(" ", "▁")
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return made


def save_tokenizer(folder, kind):
    t.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_backend(kind)),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="</s>" if kind == "closed" else "<pad>",
        model_max_length=LIMIT,
        model_input_names=[
            "input_ids",
            "attention_mask",
            *["token_type_ids"] * (kind == "wordpiece"),
        ],
    ).save_pretrained(folder)


def tiny_encoder(family, kind, **changes):
    torch.manual_seed(0)
    labels = {"reranker": ("LABEL_0",), "embedder": None}.get(kind, LABELS)
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    config = t.AutoConfig.for_model(family, **SIZES | FAMILIES[family][1] | named | changes)
    return randomise(CLASSES[kind].from_config(config))


def save(folder, family="bert", kind="embedder", model=None, **modules):
    (model or tiny_encoder(family, kind)).save_pretrained(folder)
    save_tokenizer(folder, FAMILIES[family][0])
    if kind == "embedder":
        save_modules(folder, **modules)
    return folder


def save_modules(folder, pooling="mean", steps=("Normalize",), prompts=PROMPTS, **settings):
    """A step is a module's name, or a Dense layer's outputs with any more of its settings."""
    modes = [pooling] if isinstance(pooling, str) else list(pooling)
    width = 64 * len(modes)
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    write(folder / "1_Pooling/config.json", {"embedding_dimension": 64, "pooling_mode": modes})
    generator = torch.Generator().manual_seed(1)
    for at, step in enumerate(steps, 2):
        name = step if isinstance(step, str) else "Dense"
        path = folder / f"{at}_{name}"
        modules[path.name] = name
        if name == "LayerNorm":
            write(path / "config.json", {"dimension": width})
            shapes = {"norm.weight": [width], "norm.bias": [width]}
        elif name == "Dense":
            config = {"in_features": width, "bias": False} | step
            config.setdefault("activation_function", "torch.nn.modules.linear.Identity")
            write(path / "config.json", config)
            shapes = {"linear.weight": [config["out_features"], width]}
            shapes |= {"linear.bias": [config["out_features"]]} if config["bias"] else {}
            width = config["out_features"]
        else:
            continue
        tensors = {
            key: 0.2 * torch.randn(shape, generator=generator) for key, shape in shapes.items()
        }
        save_file(tensors, path / "model.safetensors")
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
        for at, (path, name) in enumerate(modules.items())
    ]
    write(folder / "modules.json", listed)
    write(folder / "config_sentence_transformers.json", {"prompts": prompts} | settings)


def embedding_gemma(folder, model=None):
    steps = ({"out_features": 128}, {"out_features": 64}, "Normalize")
    return save(folder, "gemma3_text", model=model, steps=steps)


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
