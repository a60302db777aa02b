"""The texts that an encoder's file and its original both read, in groups."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML

from edgeproof.checkpoint.reader import Reader
from edgeproof.checks.probes import passage, rounds
from edgeproof.data.labelled import Example
from edgeproof.records.base import Record
from edgeproof.records.encoding import (
    CLASSIFIER,
    DOCUMENT,
    EMBEDDER,
    QUERY,
    RERANKER,
    Encoding,
    Text,
    parts_of,
)
from edgeproof.records.evidence import ON_EVALUATION

ALONE = ""
BATCHED = " in a padded batch"
SCRIPTS = " in other scripts"
PAIRS = " on pairs of texts"
AT_LIMIT = " at the length limit"
PAST_LIMIT = " past the length limit"
APART = " on the probes kept apart"
"""Each of these ends the names of its group's checks."""
OTHER_DOCUMENTS = 3
"""For each of a reranker's queries, beside its own."""
MOST_EVALUATED = 256

Topic = Sequence[str]
"""A query, and then its documents."""


class Probe(Record):
    text: Text
    prompt_name: str | None = None


class Probes(Record):
    groups: dict[str, list[Probe]]
    window: None = None


def scripts() -> dict[str, str]:
    """A sentence in each, by its language."""
    return dict(_written()["scripts"])


def probes_for(encoding: Encoding, reader: Reader, evaluation: Sequence[Example]) -> Probes:
    topics = _written()["topics"]
    others = list(scripts().values())
    groups = {
        ALONE: _of_topics(topics, encoding),
        SCRIPTS: [Probe(text=_asked(text, encoding, text)) for text in others],
        AT_LIMIT: [_long(encoding, reader, start, cut=True) for start in (0, 3000)],
        PAST_LIMIT: [_long(encoding, reader, start, cut=False) for start in (1500, 4500)],
        APART: _of_topics(_topics_apart(), encoding),
    }
    if encoding.kind == CLASSIFIER:
        groups[PAIRS] = [Probe(text=(query, document)) for query, document, _ in topics[:8]]
    if evaluation:
        groups[ON_EVALUATION] = _of_examples(evaluation, encoding)[:MOST_EVALUATED]
    return Probes(groups=groups)


def padding_text(encoding: Encoding) -> Text:
    """Longer than any short probe, so that all of a batch with it are padded."""
    return _asked(" ".join(passage("filler").split()[:60]), encoding)


@cache
def _written() -> dict[str, Any]:
    text = (files(__package__) / "probes.yaml").read_text(encoding="utf-8")
    return dict(YAML(typ="safe").load(text))


def _topics_apart() -> list[Topic]:
    passages = (each[kind] for each in rounds("apart") for kind in ("prose", "essay"))
    sentences = [each for text in passages for each in re.split(r"(?<=[.!?]) ", text)]
    return [sentences[at : at + 3] for at in range(0, min(len(sentences) - 2, 48), 3)]


def _asked(document: str, encoding: Encoding, query: str = "What is this about?") -> Text:
    return (query, document) if encoding.kind == RERANKER else document


def _of_topics(topics: Sequence[Topic], encoding: Encoding) -> list[Probe]:
    probes = []
    for at, (query, *documents) in enumerate(topics):
        if encoding.kind == RERANKER:
            steps = range(1, 1 + OTHER_DOCUMENTS)
            documents += [topics[(at + step) % len(topics)][-1] for step in steps]
            probes += [Probe(text=(query, document)) for document in documents]
        else:
            roles = (QUERY, DOCUMENT) if encoding.kind == EMBEDDER else (None, None)
            probes.append(Probe(text=query, prompt_name=roles[0]))
            probes += [Probe(text=document, prompt_name=roles[1]) for document in documents]
    return probes


def _of_examples(examples: Sequence[Example], encoding: Encoding) -> list[Probe]:
    examples = examples[:MOST_EVALUATED]
    if encoding.kind != RERANKER and not any(each.documents for each in examples):
        return [Probe(text=each.text) for each in examples]
    topics = [(parts_of(each.text)[0], *each.documents, *each.negatives) for each in examples]
    return _of_topics(topics, encoding)


def _long(encoding: Encoding, reader: Reader, start: int, cut: bool) -> Probe:
    """A document that is past the limit or, once it is `cut`, fills it with its prompt."""
    name = DOCUMENT if encoding.kind == EMBEDDER else None
    words = passage("filler")[start:].split()[1:]
    count = encoding.limit + 8
    document = " ".join((words * (count // len(words) + 1))[:count])
    if cut:
        prompted = encoding.prompted(_asked(document, encoding), name)
        lost = len(parts_of(prompted)[-1]) - len(parts_of(reader.cut(prompted))[-1])
        document = document[: len(document) - lost]
    return Probe(text=_asked(document, encoding), prompt_name=name)
