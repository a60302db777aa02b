"""Any embedding model or reranker in llama-server, started as its card says."""

import math
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby

import torch
from torch import Tensor

from edgeproof.formats.encoder_interface import EncoderFile
from edgeproof.formats.gguf.llama_server import llama_server
from edgeproof.records.encoding import RERANKER, Text, parts_of

SLOTS = 4
"""As many as llama-server has by default, so that a batch's texts do share its steps."""


class EncoderServer:
    """The server ends with this object."""

    def __init__(self, file: EncoderFile) -> None:
        self.file = file
        limit = file.encoding.limit
        flags: list[object] = ["--reranking" if file.encoding.kind == RERANKER else "--embeddings"]
        flags += ["--batch-size", limit, "--ubatch-size", limit, "--kv-unified"]
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        self.server = stack.enter_context(llama_server(file.path, limit + 1, flags, SLOTS))

    def run(self, texts: Sequence[Text]) -> list[Tensor]:
        """It refuses a text that is past the limit, so that is cut first."""
        return self.uncut([self.file.reader.cut(text) for text in texts])

    def ids(self, texts: list[str]) -> list[list[int]]:
        bodies = ({"content": text, "add_special": True} for text in texts)
        return [self.server.post("/tokenize", body)["tokens"] for body in bodies]

    def uncut(self, texts: Sequence[Text]) -> list[Tensor]:
        if self.file.encoding.kind != RERANKER:
            body = {
                "input": list(texts),
                "embd_normalize": 2 if self.file.encoding.normalized else -1,
            }
            rows = sorted(
                self.server.post("/v1/embeddings", body)["data"], key=lambda row: row["index"]
            )
            return [numbers(row["embedding"]) for row in rows]
        found = []
        for query, pairs in groupby(map(parts_of, texts), key=lambda pair: pair[0]):
            body = {"query": query, "documents": [pair[1] for pair in pairs]}
            rows = sorted(
                self.server.post("/v1/rerank", body)["results"], key=lambda row: row["index"]
            )
            found += [numbers([row["relevance_score"]]) for row in rows]
        return found


def numbers(values: list[float | None]) -> Tensor:
    """JSON has null for NaN."""
    return torch.tensor([math.nan if value is None else float(value) for value in values])
