"""A small tokenizer of each kind, with special tokens last so that trimming changes their ids."""

import json
from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from edgeproof.checks.probes import passage
from edgeproof.vocabulary.choice import built_in_text
from edgeproof.vocabulary.pieces import BYTES
from tests.models import SPECIAL, TEMPLATE, tiny_model
from tests.pieces import scored_pieces

SIZE = 700
TEXT = [passage("filler"), *(text for name in ("fr", "ru") for text in built_in_text(name))]
UNMADE = "Ġzyzzyva"


def _trained(splitter, size=SIZE, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator(TEXT, trainer)
    return json.loads(tokenizer.to_str())


def _byte_level():
    splitter, alphabet = pre.ByteLevel(add_prefix_space=False), pre.ByteLevel.alphabet()
    file = _trained(splitter, initial_alphabet=alphabet)
    return file, {"decoder": decoders.ByteLevel()}


def _ignoring_merges():
    """As Llama 3's, it has a token that no merge makes. Its ids are alphabetical."""
    file, rules = _byte_level()
    texts = sorted([*file["model"]["vocab"], UNMADE])
    file["model"] |= {"ignore_merges": True, "vocab": {text: at for at, text in enumerate(texts)}}
    return file, rules


def _falling_back():
    """As Gemma's, with every merge that could make a token, and its characters last."""
    file = _trained(pre.Metaspace(), SIZE - 256)
    texts = sorted(file["model"]["vocab"], key=lambda t: (len(t) == 1, file["model"]["vocab"][t]))
    halves = [(text[:at], text[at:]) for text in texts for at in range(1, len(text))]
    vocabulary = {text: at for at, text in enumerate([*BYTES, *texts])}
    merges = [pair for pair in halves if set(pair) <= vocabulary.keys()]
    file["model"] |= {"vocab": vocabulary, "merges": merges, "byte_fallback": True}
    file["pre_tokenizer"] = None
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return file, {"normalizer": normalizers.Replace(" ", "▁"), "decoder": decoders.Sequence(steps)}


def _characters():
    file = _trained(pre.Metaspace())
    file["model"]["vocab"]["<unk>"], file["model"]["unk_token"] = SIZE, "<unk>"
    return file, {"decoder": decoders.Metaspace()}


def _unigram():
    made = Tokenizer(models.Unigram())
    made.pre_tokenizer = pre.Metaspace()
    scored = sorted(scored_pieces(made, TEXT, SIZE - 256))
    pieces = [*scored, *((byte, 0) for byte in BYTES), ("<unk>", 0)]
    made.model = models.Unigram(pieces, unk_id=len(pieces) - 1, byte_fallback=True)
    file = json.loads(made.to_str())
    return file, {"decoder": decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])}


KINDS = {
    "byte-level": _byte_level,
    "ignore_merges": _ignoring_merges,
    "byte fallback": _falling_back,
    "characters": _characters,
    "unigram": _unigram,
}


@cache
def backend_of(kind):
    file, rules = KINDS[kind]()
    backend = Tokenizer.from_str(json.dumps(file))
    for part, rule in rules.items():
        setattr(backend, part, rule)
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<call>"])
    bos = [("<bos>", backend.token_to_id("<bos>"))]
    backend.post_processor = processors.Sequence(
        [processors.TemplateProcessing("<bos> $A", special_tokens=bos)]
    )
    return backend


def model_for(family, kind="byte-level", **changes):
    """Its table has rows that no token has, as Qwen's does."""
    backend = backend_of(kind)
    ids = {f"{role}_token_id": backend.token_to_id(f"<{role}>") for role in ("pad", "eos", "bos")}
    return tiny_model(family, vocab_size=backend.get_vocab_size() + 10, **ids | changes)


def save(model, folder, kind="byte-level"):
    model.save_pretrained(folder)
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos")}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_of(kind), chat_template=TEMPLATE, **roles
    ).save_pretrained(folder)
    return folder
