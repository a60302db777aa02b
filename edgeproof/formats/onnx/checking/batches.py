"""Token batches that any runtime can be fed."""

import numpy as np
import torch
from torch import Tensor

from edgeproof.formats.onnx.running.javascript import Batch
from edgeproof.formats.onnx.running.runner import OnnxRunner

KEEP = 12
DECODED = 3


def single(tokens: list[int]) -> Batch:
    return _batch([tokens], [0])


def padded(tokens: list[int], pads: int) -> Batch:
    """`tokens` as the shorter, and last, of two rows."""
    return _batch([(tokens * 2)[::-1][: len(tokens) + pads], [0] * pads + tokens], [0, pads])


def _batch(rows: list[list[int]], padding: list[int]) -> Batch:
    """A prompt, and then a few tokens one at a time."""
    prompt = max(1, len(rows[0]) - DECODED)
    steps = [[row[:prompt] for row in rows]]
    steps += [[[row[at]] for row in rows] for at in range(prompt, len(rows[0]))]
    return Batch(steps=steps, padding=padding, keep=min(KEEP, prompt - padding[-1]))


def logits_of(runner: OnnxRunner, batch: Batch) -> Tensor:
    """The last row's, [kept positions, vocabulary]."""
    runner.reset()
    logits = []
    for rows in batch.steps:
        tokens = np.array(rows, np.int64)
        mask = np.arange(runner.position + tokens.shape[1]) >= np.array(batch.padding)[:, None]
        logits.append(runner.step(tokens, mask.astype(np.int64), min(batch.keep, len(rows[0])))[-1])
    return torch.cat(logits)
