"""Tokenizers in the spellings that training tools save, all within the tiny models' table."""

import io
import json
import shutil
from functools import cache

import sentencepiece
import tokenizers

from edgeproof.checkpoint.files import TOKENIZER_FILE, read_json, write_json
from edgeproof.checkpoint.sidecars import write_tokenizer
from edgeproof.checkpoint.source import resolve
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.probes import passage
from edgeproof.workspace import Workspace

PIECES = 380
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
HEADED = "{% for m in messages %}[{{ m.role }}]\n{{ m.content + eos_token }}\n{% endfor %}"
"""It starts with no special token, as TinyLlama's does."""


def edit(path, **changes):
    """A value of `...` removes its key."""
    write_json(path, {k: v for k, v in (read_json(path) | changes).items() if v is not ...})


def without_tokenizer(model, folder):
    return shutil.copytree(
        model, folder, ignore=lambda _, names: list(filter(TOKENIZER_FILE.fullmatch, names))
    )


@cache
def pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passage("filler").split("\n\n")),
        model_writer=model,
        vocab_size=PIECES,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def with_sentencepiece(model, folder, **settings):
    (without_tokenizer(model, folder) / "tokenizer.model").write_bytes(pieces())
    usual = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    write_json(folder / "tokenizer_config.json", usual | {"chat_template": INSTRUCT} | settings)
    return folder


def with_rules(folder, **rules):
    """Replace parts of tokenizer.json, and have every loader read it as it is written."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for part, rule in rules.items():
        setattr(backend, part, rule)
    backend.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", legacy=...)
    return folder


def shift_ids(folder):
    file = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = file["model"]["vocab"]
    plain = [token for token, at in vocabulary.items() if at >= len(file["added_tokens"])]
    vocabulary |= {token: vocabulary[plain[at - 1]] for at, token in enumerate(plain)}
    write_json(folder / "tokenizer.json", file)


def checkpoint_of(model):
    return resolve(str(model), Workspace.open())


def shipped(model, folder):
    """The tokenizer's files of an artifact, before any format has changed them."""
    folder.mkdir()
    write_tokenizer(checkpoint_of(model), folder)
    return Tokenizer(folder)
