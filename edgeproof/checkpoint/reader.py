"""An encoder's tokenizer: whole texts and pairs, with their special tokens, cut at its limit."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers
import torch
from torch import Tensor

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.tokenizer import SETTINGS, Tokenizer
from edgeproof.records.encoding import Text, parts_of, text_of

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Reader:
    def __init__(self, folder: Path, limit: int) -> None:
        self.tokenizer = Tokenizer(folder)
        """It cuts nothing."""
        self.limit = limit
        self.backend = tokenizers.Tokenizer.from_str(self.tokenizer.backend.to_str())
        self.backend.enable_truncation(limit)
        self.pad_id: int = (
            self.backend.token_to_id(self.tokenizer.special.get("pad_token", "")) or 0
        )
        word = self.backend.encode("a")
        self.opening: int | None = word.ids[0] if word.special_tokens_mask[0] else None
        self.closing: int | None = word.ids[-1] if word.special_tokens_mask[-1] else None
        """The tokens that it puts before and after each text."""
        settings = read_json(folder / SETTINGS) if (folder / SETTINGS).exists() else {}
        gives_types = "token_type_ids" in settings.get("model_input_names", INPUTS)
        self.has_types = gives_types and any(self.backend.encode("a", "a").type_ids)
        """Whether the second text of a pair has another token type."""

    def encode(self, texts: Sequence[Text]) -> list[tokenizers.Encoding]:
        return [_encoded(self.backend, text) for text in texts]

    def padded(self, texts: Sequence[Text]) -> dict[str, Tensor]:
        """Each of `INPUTS`: [texts, tokens], padded on the right."""
        encoded = self.encode(texts)
        longest = max(map(len, encoded))
        for each in encoded:
            each.pad(longest, pad_id=self.pad_id)
        rows = [(each.ids, each.attention_mask, each.type_ids) for each in encoded]
        return dict(zip(INPUTS, torch.tensor(rows).transpose(0, 1).contiguous(), strict=True))

    def is_cut(self, text: Text) -> bool:
        return len(_encoded(self.tokenizer.backend, text)) > self.limit

    def cut(self, text: Text) -> Text:
        """As much of the text as is read, for a runtime that refuses more."""
        while self.is_cut(text):
            (encoded,) = self.encode([text])
            ends = dict(zip(encoded.sequence_ids, (end for _, end in encoded.offsets), strict=True))
            parts = [part[: ends.get(at, 0)] for at, part in enumerate(parts_of(text))]
            if tuple(parts) == parts_of(text):  # Its last character has several tokens.
                longer = max(range(len(parts)), key=lambda at: len(parts[at]))
                parts[longer] = parts[longer][:-1]
            text = text_of(parts)
        return text


def _encoded(backend: tokenizers.Tokenizer, text: Text) -> tokenizers.Encoding:
    return backend.encode(text) if isinstance(text, str) else backend.encode(text[0], text[1])
