"""Have the converter write a tokenizer, and mend its guesses, so that ids are the training's."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from edgeproof_llama import gguf

from edgeproof.checkpoint.tokenizer import Tokenizer, user, write_settings
from edgeproof.checks.probes import passage
from edgeproof.checks.token_ids import CHATS, UNUSUAL, Texts, rendered
from edgeproof.errors import InputError
from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.pieces import sentencepiece_model

KEYS = gguf.Keys.Tokenizer
SPLITTERS = (
    *("gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "tekken", "gpt-4o", "dbrx", "glm4"),
    *("falcon", "deepseek-v3", "deepseek-coder", "deepseek-llm", "bloom", "viking", "tiny_aya"),
    *("bailingmoe", "seed-coder", "exaone-moe", "superbpe", "afmoe", "jais-2", "default"),
)
"""llama.cpp's pre-tokenizers of bytes, one name for each rule, the commonest first."""
JOINTS = ("", "", " ", "  ", "\n", "\n\n", "\r\n", "\t", "'s", "'LL", "/", ".", "7", "2024", "é")


def write_for_converter(source: Tokenizer, rows: int, folder: Path) -> None:
    file = json.loads(source.backend.to_str())
    if file["model"]["type"] != "BPE":
        raise InputError(
            f"edgeproof writes only BPE tokenizers into GGUF, and this is {file['model']['type']}. "
            "Choose an ONNX, AWQ or pt2 recipe."
        )
    file["added_tokens"] = [each for each in file["added_tokens"] if each["id"] < rows]
    (folder / "tokenizer.json").write_text(json.dumps(file))
    if file["model"]["byte_fallback"]:
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(file, rows))
    added = {
        str(each["id"]): {key: value for key, value in each.items() if key != "id"}
        for each in file["added_tokens"]
    }
    kept = {each["content"] for each in added.values()}
    # A family's class would add its own token for a role that is left out.
    settings: dict[str, Any] = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
    settings |= {role: text for role, text in source.special.items() if text in kept}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    settings["clean_up_tokenization_spaces"] = False
    templates = {name: _with_tokens(text, source) for name, text in source.templates.items()}
    write_settings(folder, settings, templates)


def _with_tokens(template: str, source: Tokenizer) -> str:
    """The template, which now sets the special tokens that it uses.

    llama.cpp gives a template only BOS and EOS, and makes up a BOS where there is none.
    """
    given = ("bos_token", "eos_token")
    tokens = {role: text for role, text in source.special.items() if role not in given}
    tokens |= {} if "bos_token" in source.special else {"bos_token": ""}
    used = sorted(tokens.keys() & set(re.findall(r"\w+", template)))
    values = (json.dumps(tokens[role], ensure_ascii=False) for role in used)
    return "".join(map("{{% set {} = {} %}}\n".format, used, values)) + template


def mend(writer: gguf.GGUFWriter, source: Tokenizer, name: str) -> None:
    """Correct what the converter guessed as it wrote the vocabulary."""
    writer.add_name(tokenizer_name(name, source))
    _mark_added(writer, source)
    _set_ends(writer, source)
    model, splitter = (_value(writer, key) for key in (KEYS.MODEL, KEYS.PRE))
    if model == "llama":
        choose_space(writer, source)
    elif model == "gpt2" and splitter == "default":
        choose_splitter(writer, source)


@contextmanager
def vocabulary_file(writer: gguf.GGUFWriter) -> Iterator[Path]:
    """A temporary file with the metadata that has been written so far, and no weights."""
    with TemporaryDirectory() as name:
        path = Path(name) / "the vocabulary"
        alone = gguf.GGUFWriter(path, writer.arch)
        alone.kv_data = writer.kv_data
        alone.write_header_to_file()
        alone.write_kv_data_to_file()
        alone.close()
        yield path


def _value(writer: gguf.GGUFWriter, key: str) -> Any:
    return writer.kv_data[0][key].value if key in writer.kv_data[0] else None


def tokenizer_name(name: str, source: Tokenizer) -> str:
    """The name to store in the file.

    Whether special tokens swallow the spaces after them, llama.cpp reads from the name.
    """
    name = re.sub(r"(?i)(phi|modern)-?(3|bert)", r"\1_\2", name)
    added = {each.content: each for each in source.backend.get_added_tokens_decoder().values()}
    like_phi = {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= added.keys() and added["</s>"].rstrip
    return f"{name} (Phi-3 tokenizer)" if like_phi else name


def framing_tokens(source: Tokenizer) -> set[int]:
    """The ids that open and close texts and turns, and so are never part of an answer."""
    roles = ("bos_token", "eos_token", "pad_token", "unk_token")
    texts = [source.special[role] for role in roles if role in source.special]
    for kind in ("a system message", "several turns"):
        with suppress(InputError):
            texts.append(source.render(*CHATS[kind]))
    framing = {token for text in texts for token in source.encode(text)}
    return framing | set(source.stop_ids)


def _mark_added(writer: gguf.GGUFWriter, source: Tokenizer) -> None:
    """Set the type of each added token.

    Servers hide control tokens, so one that an answer may hold, such as a label, is not one. Some
    families' code also misses a token that was added in the place of an unused one.
    """
    kinds = _value(writer, KEYS.TOKEN_TYPE)
    framing = framing_tokens(source)
    for token, added in source.backend.get_added_tokens_decoder().items():
        kind = kinds[token] if token < len(kinds) else None
        missed = kind == gguf.TokenType.NORMAL and "▁" not in added.content
        if missed and added.special:
            kind = gguf.TokenType.CONTROL
        elif missed:
            kind = gguf.TokenType.USER_DEFINED
        if kind == gguf.TokenType.CONTROL and token not in framing:
            kind = gguf.TokenType.USER_DEFINED
        if kind is not None:
            kinds[token] = kind


def _set_ends(writer: gguf.GGUFWriter, source: Tokenizer) -> None:
    """Set the file's BOS and its stop tokens.

    llama.cpp starts every prompt alike, so where chats and plain text differ, chats decide.
    """
    adds = bool(source.prefix) and (source.prefix == source.chat([user("a")])[:1])
    writer.add_add_bos_token(adds)
    writer.add_add_eos_token(False)
    if adds:
        writer.add_bos_token_id(source.prefix[0])
    if source.stop_ids and _value(writer, KEYS.EOS_ID) not in source.stop_ids:
        writer.add_eos_token_id(source.stop_ids[0])
    others = [token for token in source.stop_ids[::-1] if token != _value(writer, KEYS.EOS_ID)]
    slots = (KEYS.EOT_ID, KEYS.EOM_ID)
    for slot in slots:
        writer.remove_key(slot)
    if len(others) > len(slots):  # It knows many by their text.
        with vocabulary_file(writer) as file:
            known = Llama(file).stop_ids
        others = [token for token in others if token not in known]
    for slot, token in zip(slots, others, strict=False):
        writer.add_uint32(slot, token)


def choose_space(writer: gguf.GGUFWriter, source: Tokenizer) -> None:
    """Set whether a space is put before a text, by which way gives more of the source's ids.

    llama.cpp puts one after every special token and at the start, or in neither place.
    """
    faults = {}
    word = source.backend.encode("a", add_special_tokens=False)
    if word.tokens[0].startswith("▁"):
        texts = Texts(source.backend, rendered(source))
        for space in (True, False):
            writer.add_add_space_prefix(space)
            with vocabulary_file(writer) as file:
                start, *ids = map(Llama(file).encode, ["a", *texts.all])
            # Chats decide, and then how a plain prompt starts.
            faults[space] = (len(texts.differences(ids)[0]), start != word.ids)
    writer.add_add_space_prefix(min(faults, key=faults.__getitem__, default=False))


def choose_splitter(writer: gguf.GGUFWriter, source: Tokenizer) -> None:
    """Set the pre-tokenizer whose ids are nearest to the source's.

    The converter knows a tokenizer by a hash of some ids, which any change of them defeats.
    """
    # Runs of the vocabulary's own tokens tell similar rules apart.
    choose = random.Random(0)
    tokens = choose.choices(range(source.backend.get_vocab_size(False)), k=1500)
    runs = "".join(source.decode([token]) + choose.choice(JOINTS) for token in tokens)
    text = "\n".join([passage("code"), passage("languages"), *UNUSUAL.values(), runs])
    expected = Counter(source.encode(text))
    misses = {}
    with vocabulary_file(writer) as file:
        for splitter in SPLITTERS:
            actual = Counter(Llama(file, splitter=splitter).encode(text))
            misses[splitter] = (actual - expected).total() + (expected - actual).total()
            if not misses[splitter]:
                break
    writer.add_tokenizer_pre(min(misses, key=misses.__getitem__))
