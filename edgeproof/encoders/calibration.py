"""The rows that an encoder is calibrated on: the user's texts, or ours with their words varied."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import chain, count, starmap

import torch
from torch import Tensor

from edgeproof.config.rows import RowFile
from edgeproof.data.labelled import read_examples
from edgeproof.encoders.forward import Program
from edgeproof.encoders.packing import in_rows
from edgeproof.records.encoding import (
    DOCUMENT,
    EMBEDDER,
    QUERY,
    RERANKER,
    Encoding,
    Text,
    parts_of,
    text_of,
)

SHORT_ROW = 256
LONG_ROW = 512
LONG_EVERY = 4
"""One row in so many is a single text. A fit would else move its error to late positions."""
VARIED = 0.35
"""The share of words that are drawn from the vocabulary, so that few texts reach most weights."""
OTHER_LANGUAGES = 0.2
SENTENCE = re.compile(r"(?<=[.!?])\s+|(?<=[。।])|\n+")


def calibration_rows(
    program: Program, file: RowFile | None, tokens: int, seed: int, longest: int = LONG_ROW
) -> Tensor:
    """About so many tokens as packed rows, [rows, length], in a seeded random order."""
    choose = random.Random(seed)
    encoding = program.encoder.encoding
    length = max(min(encoding.limit, longest), SHORT_ROW)
    words = _words(program)
    own = _users_texts(file, encoding, choose) if file else _our_texts(encoding, choose)

    def texts() -> Iterator[tuple[Text, str | None]]:
        """Each as it is, and then again and again with other words."""
        for lap in count():
            for text, prompt_name in choose.sample(own, len(own)):
                if lap:
                    parts = [_varied(part, words, choose) for part in parts_of(text)]
                    text = text_of(parts)
                yield text, prompt_name

    def rows_of(given: Iterator[tuple[Text, str | None]]) -> Iterator[list[int]]:
        prompted = starmap(encoding.prompted, given)
        return in_rows((program.reader.encode([text])[0] for text in prompted), length)

    short = rows_of(texts())
    long = rows_of(_joined(texts(), length))
    numbers = range(max(tokens // length, 2))
    return torch.tensor([next(long if at % LONG_EVERY == 1 else short) for at in numbers])


def _joined(
    texts: Iterator[tuple[Text, str | None]], words: int
) -> Iterator[tuple[Text, str | None]]:
    """Each text, with those after it added to its end until it has so many words."""
    for text, prompt_name in texts:
        *first, last = parts_of(text)
        pieces = last.split()
        while len(pieces) < words:
            pieces += parts_of(next(texts)[0])[-1].split()
        yield text_of([*first, " ".join(pieces)]), prompt_name


def _users_texts(
    file: RowFile, encoding: Encoding, choose: random.Random
) -> list[tuple[Text, str | None]]:
    examples = read_examples(file, encoding)
    texts: list[tuple[Text, str | None]] = []
    for example in examples:
        documents = (*example.documents, *example.negatives)
        if encoding.kind == RERANKER and isinstance(example.text, str):
            other = choose.choice(examples)
            documents += other.documents[:1] or parts_of(other.text)[:1]
            texts += [((example.text, document), None) for document in documents]
        else:
            texts.append((example.text, QUERY if documents else None))
            texts += [(document, DOCUMENT) for document in documents]
    return texts


def _our_texts(encoding: Encoding, choose: random.Random) -> list[tuple[Text, str | None]]:
    """Questions, sentences and passages. A pair's second text holds its first half of the time."""
    passages = {
        path.name: path.read_text(encoding="utf-8").split("\n---\n")
        for path in sorted((files("edgeproof.vocabulary") / "texts").iterdir(), key=str)
    }
    english = passages.pop("en.txt")
    others = [each for passage in chain(*passages.values()) for each in _sentences(passage)]
    seeds = json.loads((files("edgeproof.quantize") / "seeds.json").read_text(encoding="utf-8"))
    short = [*seeds["chat"], *(each for passage in english for each in _sentences(passage))]
    short += choose.sample(others, min(len(others), round(OTHER_LANGUAGES * len(short))))

    texts: list[tuple[Text, str | None]] = []
    if encoding.kind != RERANKER:
        roles = (QUERY, DOCUMENT) if encoding.kind == EMBEDDER else (None, None)
        texts += [(text, choose.choice((roles[0], roles[1], None))) for text in short]
        texts += [(text, roles[1]) for text in english[::2]]
    if encoding.takes_pairs:
        for passage in english:
            query = " ".join(choose.choice(_sentences(passage)).split()[:8])
            texts += [((query, passage), None), ((choose.choice(short), passage), None)]
    return texts


def _sentences(passage: str) -> list[str]:
    return [each.strip() for each in SENTENCE.split(passage) if each.strip()]


def _words(program: Program) -> Sequence[str]:
    """Pieces of words, from the whole vocabulary."""
    backend = program.reader.backend
    step = backend.get_vocab_size(False) // 8000 + 1
    pieces = backend.decode_batch([[id] for id in range(0, backend.get_vocab_size(False), step)])
    return [word for piece in pieces if (word := piece.strip(" #")).isalnum()] or ["a"]


def _varied(text: str, words: Sequence[str], choose: random.Random) -> str:
    kept = text.split(" ")
    return " ".join(choose.choice(words) if choose.random() < VARIED else word for word in kept)
