"""Several texts in one row of integers, so that the quantiser's rows have no padding.

Each integer holds a token's id, its type, and whether a text starts with it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import tokenizers
import torch
from torch import Tensor

TYPE_BIT = 32
START_BIT = 33
SHORTEST = 4
"""No text is cut to fewer tokens, to fill a row."""


@dataclass(frozen=True)
class Unpacked:
    """Each is [rows, tokens]."""

    ids: Tensor
    types: Tensor
    texts: Tensor
    """The number of each token's text, counted over all rows."""
    positions: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Unpacked":
        starts = rows >> START_BIT
        places = torch.arange(rows.shape[1])
        return cls(
            ids=rows & (1 << TYPE_BIT) - 1,
            types=rows >> TYPE_BIT & 1,
            texts=starts.flatten().cumsum(0).view_as(rows) - 1,
            positions=places - (places * starts).cummax(1).values,
        )


def packed(text: tokenizers.Encoding) -> list[int]:
    tokens = [
        id | min(kind, 1) << TYPE_BIT for id, kind in zip(text.ids, text.type_ids, strict=True)
    ]
    return [tokens[0] | 1 << START_BIT, *tokens[1:]]


def in_rows(texts: Iterable[tokenizers.Encoding], length: int) -> Iterator[list[int]]:
    """Full rows. A text that does not fit is cut before its last token, as at the limit."""
    row: list[int] = []
    for text in filter(len, texts):
        tokens = packed(text)
        room = length - len(row)
        if 0 < room - len(tokens) < SHORTEST:  # The next would have too little room.
            if room >= 2 * SHORTEST:  # This one may be at the limit already, and must not grow.
                tokens = tokens[: room - SHORTEST - 1] + tokens[-1:]
            else:
                tokens = tokens[:-1] + tokens[1:SHORTEST][: room - len(tokens)] + tokens[-1:]
        row += tokens if len(tokens) <= room else tokens[: room - 1] + tokens[-1:]
        if len(row) == length:
            yield row
            row = []
