"""How far one model's next-token probabilities are from another's."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgeproof.errors import RunnerError
from edgeproof.records.evidence import Gate, Measurement, not_applicable


@dataclass(frozen=True)
class Score:
    """The comparison of the logits at one position."""

    position: int
    kl: float
    same_top: bool
    loss_gap: float
    """How much less log-probability the artifact gives to the token that really follows."""


def compare(expected: Tensor, actual: Tensor, position: int, following: int | None) -> Score:
    # Some converters leave out the rows that only pad a table.
    if len(actual) < len(expected) and expected.softmax(-1)[len(actual) :].sum() < 1e-4:
        expected = expected[: len(actual)]
    if actual.shape != expected.shape:
        raise RunnerError(f"it gives {len(actual)} logits where the original gives {len(expected)}")
    p = expected.log_softmax(-1)
    q = actual.log_softmax(-1)
    gap = p - q
    kl = float(torch.dot(p.exp(), gap).abs())  # Rounding can leave it just under zero.
    same_top = bool(expected.numpy().argmax() == actual.numpy().argmax()) and math.isfinite(kl)
    return Score(position, kl, same_top, 0.0 if following is None else float(gap[following]))


def mean_kl(scores: list[Score]) -> float:
    return sum(score.kl for score in scores) / len(scores)


def kl_between(expected: Tensor, actual: Tensor) -> float:
    """The mean over two runs' logits, each [positions, vocabulary]."""
    return mean_kl([compare(p, q, 0, None) for p, q in zip(expected, actual, strict=True)])


def summary(scores: list[Score]) -> dict[str, float]:
    kl = np.array([score.kl for score in scores])
    same_top = np.array([score.same_top for score in scores])
    loss_gaps = np.array([score.loss_gap for score in scores])
    root = math.sqrt(len(scores))
    with np.errstate(all="ignore"):
        ratio = float(np.exp(loss_gaps.mean()))
        return {
            "kl": float(kl.mean()),
            "kl_error": float(kl.std() / root),
            "kl_median": float(np.median(kl)),
            "kl_p99": float(np.percentile(kl, 99)),
            "kl_max": float(kl.max()),
            "top1": float(same_top.mean()),
            "top1_error": float(same_top.std() / root),
            "perplexity_ratio": ratio,
            "perplexity_ratio_error": float(ratio * loss_gaps.std() / root),
        }


def kl_measurement(gate: Gate, name: str, scores: list[Score], why_none: str = "") -> Measurement:
    if not scores:
        return not_applicable(gate, name, why_none)
    series = tuple(sorted(((score.position, score.kl) for score in scores), key=lambda x: x[0]))
    return Measurement(gate=gate, name=name, value=mean_kl(scores), limit="max_kl", kl=series)
