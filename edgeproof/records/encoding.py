"""What a model that reads a text whole makes of it, beside what its config.json says."""

from collections.abc import Sequence
from typing import Final, Literal

from edgeproof.errors import InputError
from edgeproof.records.base import Record

ENCODING = "encoding.json"
EMBEDDER: Final = "feature-extraction"
RERANKER: Final = "text-ranking"
CLASSIFIER: Final = "text-classification"
TAGGER: Final = "token-classification"
NOUNS = {
    EMBEDDER: "an embedding model",
    RERANKER: "a reranker",
    CLASSIFIER: "a text classifier",
    TAGGER: "a token classifier",
}
QUERY: Final = "query"
DOCUMENT: Final = "document"
"""The prompts that every embedding model has, though they may be empty."""

Text = str | tuple[str, str]
"""One text, or a pair that is read together."""


def parts_of(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else tuple(text)


def text_of(parts: Sequence[str]) -> Text:
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


class Step(Record):
    """One of sentence-transformers' modules after the pooling."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    folder: str = ""


class Encoding(Record):
    kind: Literal[
        "feature-extraction", "text-ranking", "text-classification", "token-classification"
    ]
    limit: int
    """The most tokens that it reads of a text, special ones included. The rest are cut."""
    pooling: tuple[str, ...] = ()
    """sentence-transformers' modes. Empty where the model has a head of its own."""
    steps: tuple[Step, ...] = ()
    dimensions: int | None = None
    """How many of a vector's numbers are kept, if not all."""
    lower_case: bool = False
    """Whether text is lowered before its tokenizer reads it."""
    prompts: dict[str, str] = {}  # noqa: RUF012
    default_prompt: str | None = None
    """The name of the one that a text gets if none is asked for."""
    labels: tuple[str, ...] = ()
    activation: Literal["softmax", "sigmoid", "none"] = "none"
    """What turns the file's outputs into scores."""

    @property
    def noun(self) -> str:
        return NOUNS[self.kind]

    @property
    def takes_pairs(self) -> bool:
        return self.kind in (RERANKER, CLASSIFIER)

    @property
    def normalized(self) -> bool:
        """Whether its vectors have a length of 1."""
        return bool(self.steps) and self.steps[-1].kind == "Normalize" and not self.dimensions

    def prompted(self, text: Text, name: str | None = None) -> Text:
        """The text after the prompt of this name, or else after the default one."""
        name = name or self.default_prompt
        if name and name not in (*self.prompts, QUERY, DOCUMENT):
            known = ", ".join(dict.fromkeys((QUERY, DOCUMENT, *self.prompts)))
            raise InputError(f"This model has no prompt called {name}. It has {known}.")
        prompt = self.prompts.get(name or "", "")
        return prompt + text if isinstance(text, str) else (prompt + text[0], text[1])
