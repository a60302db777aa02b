"""Restate a WordPiece tokenizer in the few rules that ExecuTorch's tokenizer has.

That has replacements, a split by a regex, and BPE, which looks a whole piece up first. So
replacements do BERT's lowering and spacing, and a regex of the whole vocabulary takes the longest
token each time. A space marks the start of a word, in place of ## on every other token.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, groupby
from typing import Any

import tokenizers

Rule = dict[str, Any]
Trie = dict[str, "Trie"]

UNKNOWN = "\ufdd0"
"""Unicode keeps this code point for a program's own use, so no vocabulary has it."""
CODE_POINTS = (range(0xD800), range(0xE000, 0x30000), range(0xE0000, 0xE01F0))
SYLLABLES = range(0xAC00, 0xD7A4)
JAMO = range(0x1100, 0x1200)
PIECES_AT_ONCE = 4000
"""With many more in one regex, RE2 has no memory for its fast engine, and logs each match."""


def as_bpe(file: Rule, backend: tokenizers.Tokenizer) -> Rule:
    model = file["model"]
    prefix = model["continuing_subword_prefix"]
    added = [each | {"normalized": False} for each in file["added_tokens"]]
    whole = {each["content"] for each in added}

    def spelt(piece: str) -> str:
        if piece in whole:
            return piece
        return (
            piece.removeprefix(prefix)
            if piece.startswith(prefix) and piece != prefix
            else f" {piece}"
        )

    vocabulary = {spelt(piece): token for piece, token in model["vocab"].items()}
    pieces = [piece for piece in vocabulary if piece not in whole]
    first = {piece[1:2] for piece in pieces if piece.startswith(" ")} - {""}
    later = {each for piece in pieces for each in (piece[2:] if piece.startswith(" ") else piece)}
    longest = model["max_input_chars_per_word"]
    unreadable = f" (?:[^ {_set(first)}][^ ]*|[^ ]+[^ {_set(later)}][^ ]*|[^ ]{{{longest + 1},}})"
    images = _images(backend, first | later)
    knows_korean = any(sum(ord(each) in JAMO for each in piece) > 1 for piece in pieces)
    images = {
        image: each for image, each in images.items() if _is_needed(image, each[0], knows_korean)
    }
    steps = [
        *(_replace(f"[{_set(characters)}]", image) for image, characters in images.items()),
        {"type": "Prepend", "prepend": " "},
        _replace(" +", " "),
        _replace(r" \z", ""),
        _replace(unreadable, UNKNOWN),
    ]
    bpe = {"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": True}
    return file | {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _splits(pieces)},
        "model": bpe | {"unk_token": model["unk_token"]},
        "decoder": {"type": "Fuse"},
    }


def _images(backend: tokenizers.Tokenizer, known: set[str]) -> dict[str, list[str]]:
    """The characters that the source changes or sets apart, by what it makes of them."""
    images = defaultdict(list)
    for character in map(chr, chain(*CODE_POINTS)):
        if unicodedata.category(character) == "Cn":
            continue
        text = f"a{character}a"
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        image = " ".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))[1:-1]
        image = "".join(each if each in known or each == " " else UNKNOWN for each in image)
        if UNKNOWN in image and " " not in image:  # One unknown character spoils its whole word.
            image = UNKNOWN
        if image != (character if character in known else UNKNOWN):
            images[image].append(character)
    return images


def _is_needed(image: str, character: str, knows_korean: bool) -> bool:
    """A Korean syllable that is spelt out takes a whole step, which slows every text.

    So only everyday ones get a step, and only in a vocabulary that has Korean words.
    """
    if ord(character) not in SYLLABLES or ord(image[0]) not in JAMO:
        return True
    return knows_korean and len(character.encode("euc_kr")) == 2


def _splits(pieces: list[str]) -> list[Rule]:
    """Each cuts off the first tokens that have a few first letters, and the last cuts the rest."""
    groups: list[list[str]] = [[]]
    starts = sorted(piece for piece in pieces if piece.startswith(" "))
    for _, alike in groupby(starts, lambda piece: piece[:2]):
        if len(groups[-1]) > PIECES_AT_ONCE:
            groups.append([])
        groups[-1] += alike
    patterns = [f"{_longest(_trie(group))}| ?[^ ]+" for group in groups]
    later = _longest(_trie(piece for piece in pieces if not piece.startswith(" ")))
    patterns.append(f" [^ {UNKNOWN}]+|{later}|[^ ]")
    keys = {"type": "Split", "behavior": "Isolated", "invert": False}
    return [keys | {"pattern": {"Regex": pattern}} for pattern in patterns]


def _replace(pattern: str, content: str) -> Rule:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _escaped(character: str) -> str:
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"


def _set(characters: Iterable[str]) -> str:
    """What goes between a regex's brackets, in ranges."""
    codes = sorted(map(ord, characters))
    runs = (
        [code for _, code in run] for _, run in groupby(enumerate(codes), lambda x: x[1] - x[0])
    )
    return "".join(
        "-".join(_escaped(chr(end)) for end in sorted({run[0], run[-1]})) for run in runs
    )


def _trie(pieces: Iterable[str]) -> Trie:
    """The key "" marks where a piece ends."""
    root: Trie = {}
    for piece in pieces:
        node = root
        for character in (*piece, ""):
            node = node.setdefault(character, {})
    return root


def _longest(node: Trie) -> str:
    """A regex for the longest of its pieces that a text starts with."""
    branches = [_escaped(key) + _longest(child) for key, child in sorted(node.items()) if key]
    if not branches or (len(branches) == 1 and "" not in node):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if '' in node else ''}"
