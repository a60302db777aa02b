"""An embedding model, a reranker or a classifier of any format, in its own runtime."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgeproof import formats
from edgeproof.checkpoint.reader import Reader
from edgeproof.encoders.outputs import Served, scores
from edgeproof.errors import InputError
from edgeproof.formats.encoder_interface import EncoderFile
from edgeproof.formats.intact import intact_manifest
from edgeproof.formats.locate import locate
from edgeproof.records.encoding import CLASSIFIER, EMBEDDER, ENCODING, RERANKER, Encoding, Text

Found = dict[str, Any]
WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\S")
"""Each Chinese or Japanese character is one, as is each mark."""


def open_encoder(path: Path) -> tuple[Served, Reader]:
    traits, file = locate(path)
    traits.check_installed()
    folder = traits.folder_of(file)
    intact_manifest(file, folder)
    encoding = Encoding.read(folder / ENCODING)
    reader = Reader(folder, encoding.limit)
    runner = formats.get_for_encoders(traits.name).load(EncoderFile(file, encoding, reader))
    return Served(runner, encoding), reader


class LoadedEncoder:
    def __init__(self, model: Served, reader: Reader) -> None:
        self._model = model
        self._reader = reader
        self.kind = model.encoding.kind
        self.context = model.encoding.limit
        self.labels = model.encoding.labels
        self.prompts = model.encoding.prompts

    def _scores(self, texts: Sequence[Text]) -> list[Tensor]:
        return [scores(logits, self._model.encoding) for logits in self._model.outputs(texts)]

    def _listed(self, given: Any) -> list[Text]:
        """One text or several. A pair is a tuple, or a list within the list."""
        texts = [given] if self._is_one(given) else given
        listed: list[Text] = []
        for text in texts if hasattr(texts, "__iter__") else [texts]:
            is_pair = isinstance(text, tuple | list) and [*map(type, text)] == [str, str]
            if not isinstance(text, str) and not (is_pair and self._model.encoding.takes_pairs):
                raise InputError(f"Give a text, or a list of texts, not {type(text).__name__}.")
            listed.append(text if isinstance(text, str) else (text[0], text[1]))
        return listed

    def _is_one(self, given: Any) -> bool:
        is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str)
        return isinstance(given, str) or (is_pair and self._model.encoding.takes_pairs)


class Embedder(LoadedEncoder):
    def embed(self, texts: str | Sequence[str], prompt_name: str | None = None) -> Tensor:
        """[dimensions] for one text, and [texts, dimensions] for a list."""
        listed = self._listed(texts)
        vectors = torch.stack(self._model.outputs(listed or ["a"], prompt_name))[: len(listed)]
        return vectors[0] if self._is_one(texts) else vectors


class Reranker(LoadedEncoder):
    def rank(self, query: str, documents: Sequence[str], top_k: int | None = None) -> list[Found]:
        """The `index`, `score` and `text` of each document, the best first."""
        documents = [documents] if isinstance(documents, str) else list(documents)
        logits = self._model.outputs(self._listed([(query, each) for each in documents]))
        order = sorted(range(len(logits)), key=lambda at: -float(logits[at][0]))
        found = [float(scores(each, self._model.encoding)[0]) for each in logits]
        return [{"index": at, "score": found[at], "text": documents[at]} for at in order[:top_k]]


class Classifier(LoadedEncoder):
    def classify(self, texts: Text | Sequence[Text]) -> Any:
        """Each `label` with its `score`, the likeliest first. For a list, such a list for each."""
        found = [self._ranked(each) for each in self._scores(self._listed(texts))]
        return found[0] if self._is_one(texts) else found

    def _ranked(self, found: Tensor) -> list[Found]:
        order = found.argsort(descending=True, stable=True)
        return [{"label": self.labels[at], "score": float(found[at])} for at in order]


class Tagger(LoadedEncoder):
    def classify(self, texts: str | Sequence[str]) -> Any:
        """Each entity's `label`, `score`, `text`, `start` and `end`. For a list, a list each."""
        listed = self._listed(texts)
        found = list(map(self._entities, map(str, listed), self._scores(listed)))
        return found[0] if self._is_one(texts) else found

    def _entities(self, text: str, probabilities: Tensor) -> list[Found]:
        """A word has its first token's label, and an entity its least sure word's score."""
        entities: list[Found] = []
        last = "O"
        for start, end, token in self._words(text):
            score, index = probabilities[token].max(0)
            tag = self.labels[index]
            label = tag[2:] if tag.startswith(("B-", "I-", "E-", "S-")) else tag
            if label == last != "O" and not tag.startswith(("B-", "S-")):
                entities[-1] |= {"end": end, "score": min(entities[-1]["score"], float(score))}
            elif label != "O":
                entities.append({"label": label, "score": float(score), "start": start, "end": end})
            last = label
        return [each | {"text": text[each["start"] : each["end"]]} for each in entities]

    def _words(self, text: str) -> list[tuple[int, int, int]]:
        """The start, the end and the first token of each word that is read."""
        (tokens,) = self._reader.encode([text])
        ends = [end for _, end in tokens.offsets]
        words = []
        for word in WORD.finditer(text):
            token = next((at for at, end in enumerate(ends) if end > word.start()), None)
            if token is not None:
                words.append((word.start(), word.end(), token))
        return words


def load_encoder_file(path: Path) -> LoadedEncoder:
    model, reader = open_encoder(path)
    kinds = {EMBEDDER: Embedder, RERANKER: Reranker, CLASSIFIER: Classifier}
    return kinds.get(model.encoding.kind, Tagger)(model, reader)
