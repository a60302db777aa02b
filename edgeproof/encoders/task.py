"""An encoder's answers to the user's rows: labels, tags, or the documents that it finds."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest

import torch
import torch.nn.functional as F
from torch import Tensor

from edgeproof.checkpoint.reader import Reader
from edgeproof.data.labelled import Example
from edgeproof.encoders.outputs import Model, scores
from edgeproof.process.count import reached
from edgeproof.records.base import fingerprint
from edgeproof.records.encoding import DOCUMENT, QUERY, RERANKER, TAGGER, Text, parts_of
from edgeproof.records.task import Answered, Answers, Measure, Said

CANDIDATES = 9
"""How many wrong documents a reranker is shown for a query, if its rows give fewer."""
AT_ONCE = 256
NOTHING = "(none)"

Reply = tuple[str | None, str]
"""A row's right answer, if it has one, and the model's."""


def answer(model: Model, reader: Reader, examples: Sequence[Example]) -> Answers:
    timed = _Timed(model)
    measure: Measure = "accuracy"
    if model.encoding.kind == TAGGER:
        replies = _tags(timed, reader, examples)
    elif model.encoding.labels:
        replies = _labels(timed, examples)
    else:
        has_documents = any(each.documents or each.negatives for each in examples)
        measure = "recall@1" if has_documents else "nearest neighbour"
        search = _Search(examples, has_documents)
        examples = search.queries
        replies = search.replies(timed)
    rows = (
        Answered(
            index=each.index,
            line=each.place.number,
            prompt=" → ".join(parts_of(each.text)),
            expected=None if right is None else Said(text=right, content=right),
            answer=Said(text=given, content=given),
        )
        for each, (right, given) in zip(examples, replies, strict=True)
    )
    asked = fingerprint([(each.text, each.documents, each.negatives) for each in examples])
    return Answers(rows=tuple(rows), asked=asked, measure=measure, texts_s=timed.speed)


class _Timed:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.encoding = model.encoding
        self.speed = 0.0

    def outputs(self, texts: Sequence[Text], prompt_name: str | None = None) -> list[Tensor]:
        started = time.perf_counter()
        found: list[Tensor] = []
        while len(found) < len(texts):
            reached(len(found), len(texts))
            found += self.model.outputs(texts[len(found) :][:AT_ONCE], prompt_name)
        self.speed = len(texts) / (time.perf_counter() - started)
        return found


def _labels(model: Model, examples: Sequence[Example]) -> list[Reply]:
    encoding = model.encoding

    def listed(labels: Iterable[str]) -> str:
        return ", ".join(sorted(labels)) or NOTHING

    replies = []
    for example, logits in zip(
        examples, model.outputs([each.text for each in examples]), strict=True
    ):
        found = scores(logits, encoding)
        chosen = found > 0.5 if encoding.activation == "sigmoid" else found == found.max()
        given = listed(
            label for label, is_chosen in zip(encoding.labels, chosen, strict=False) if is_chosen
        )
        replies.append((None if example.labels is None else listed(example.labels), given))
    return replies


def _tags(model: Model, reader: Reader, examples: Sequence[Example]) -> list[Reply]:
    """A word has its first token's tag. A row is right if all the words that are read are."""
    texts = [each.text for each in examples]
    replies = []
    for example, tokens, logits in zip(
        examples, reader.encode(texts), model.outputs(texts), strict=True
    ):
        text = str(example.text)
        tags: dict[int, str] = {}
        read = zip(tokens.offsets, tokens.special_tokens_mask, logits.argmax(-1), strict=False)
        for (start, end), is_special, index in read:
            if not is_special and text[start:end].strip():
                word = len(text[:end].split()) - 1
                tags.setdefault(word, model.encoding.labels[index])
        right = example.labels and _tagged(example.words, {at: example.labels[at] for at in tags})
        replies.append((right or None, _tagged(example.words, tags)))
    return replies


def _tagged(words: Sequence[str], tags: dict[int, str]) -> str:
    return " ".join(f"{words[at]}/{tag}" for at, tag in tags.items() if tag != "O") or NOTHING


class _Search:
    """Each query among the rows' documents or, if there are none, among the other rows' texts."""

    def __init__(self, examples: Sequence[Example], has_documents: bool) -> None:
        self.has_documents = has_documents
        self.right: dict[Text, list[str]] = defaultdict(list)
        self.wrong: dict[Text, list[str]] = defaultdict(list)
        firsts: dict[Text, Example] = {}
        for each in examples:
            firsts.setdefault(each.text, each)
            self.right[each.text] += each.documents
            self.wrong[each.text] += each.negatives
        self.queries = list(firsts.values())
        self.labels = {str(each.text): each.labels[0] for each in self.queries if each.labels}
        documents = (text for each in examples for text in (*each.documents, *each.negatives))
        self.index = list(dict.fromkeys(documents if has_documents else map(str, firsts)))

    def replies(self, model: Model) -> list[Reply]:
        found = self._reranked(model) if model.encoding.kind == RERANKER else self._nearest(model)
        return [
            self._reply(str(each.text), best)
            for each, best in zip(self.queries, found, strict=True)
        ]

    def _reply(self, query: str, best: str) -> Reply:
        if query in self.labels:
            return self.labels[query], self.labels.get(best, best)
        right = self.right[query]
        return (right[0], right[0] if best in right else best) if right else (None, best)

    def _nearest(self, model: Model) -> list[str]:
        index = F.normalize(
            torch.stack(model.outputs(self.index, DOCUMENT if self.has_documents else None))
        )
        queries = index
        if self.has_documents:
            queries = torch.stack(model.outputs([each.text for each in self.queries], QUERY))
        similarity = queries @ index.T
        if not self.has_documents:
            similarity.fill_diagonal_(-2)
        return [self.index[at] for at in similarity.argmax(1)]

    def _reranked(self, model: Model) -> list[str]:
        holding: dict[str, list[str]] = defaultdict(list)
        for document in self.index:
            for word in _words(document):
                holding[word].append(document)
        candidates = {each.text: self._candidates(str(each.text), holding) for each in self.queries}
        pairs = [
            (str(query), each) for query, documents in candidates.items() for each in documents
        ]
        found = dict(zip(pairs, (float(x[0]) for x in model.outputs(pairs)), strict=True))
        return [
            max((found[str(query), each], each) for each in documents)[1]
            for query, documents in candidates.items()
        ]

    def _candidates(self, query: str, holding: dict[str, list[str]]) -> list[str]:
        """Its own, and then those that share its rarest words, as a first search would find."""
        own = list(dict.fromkeys((*self.right[query], *self.wrong[query])))
        shared: dict[str, float] = defaultdict(
            float, dict.fromkeys(self.index[: 2 * CANDIDATES], 0.0)
        )
        for word in _words(query):
            for document in holding.get(word, ()):
                shared[document] += 1 / len(holding[word])
        others = [each for each in shared if each != query and each not in own]
        return own + nlargest(CANDIDATES - len(self.wrong[query]), others, key=shared.__getitem__)


def _words(text: str) -> list[str]:
    return sorted(set(re.findall(r"\w+", text.lower())))
