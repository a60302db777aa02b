"""How close a file's outputs are to the original's, in the measures that suit its kind."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from edgeproof.encoders.outputs import log_probabilities
from edgeproof.encoders.probes import Probe
from edgeproof.records.encoding import EMBEDDER, QUERY, RERANKER, TAGGER, Encoding, parts_of

NEIGHBOURS = 5
MANY = 20
"""With fewer texts a mean or a share would be chance, so only the worst text is judged."""


@dataclass(frozen=True)
class Figure:
    metric: str
    name: str
    limit: str
    value: float


def figures(
    encoding: Encoding,
    probes: Sequence[Probe],
    expected: Sequence[Tensor],
    actual: Sequence[Tensor],
) -> list[Figure]:
    """The outputs have the same shapes. The figures for all texts come before that of the worst."""
    if encoding.kind == EMBEDDER:
        found = _of_vectors(probes, torch.stack(list(expected)), torch.stack(list(actual)))
    else:
        found = _of_logits(encoding, probes, expected, actual)
    return found if len(probes) >= MANY else found[-1:]


def _of_vectors(probes: Sequence[Probe], expected: Tensor, actual: Tensor) -> list[Figure]:
    expected = F.normalize(expected.double())
    actual = F.normalize(actual.double())
    cosines = (expected * actual).sum(1)
    right = _nearest(probes, expected, expected)

    def overlap(index: Tensor) -> float:
        found = _nearest(probes, actual, index)
        return float((found[..., None] == right[:, None]).any(-1).double().mean())

    limit = "min_neighbour_overlap"
    return [
        Figure("cosine", "mean cosine", "min_cosine", float(cosines.mean())),
        Figure("neighbour_overlap", "neighbours found", limit, overlap(actual)),
        Figure(
            "index_overlap", "neighbours found in the original's index", limit, overlap(expected)
        ),
        Figure("cosine_worst", "worst cosine", "min_worst_cosine", float(cosines.min())),
    ]


def _nearest(probes: Sequence[Probe], vectors: Tensor, index: Tensor) -> Tensor:
    """Each text's neighbours among the different texts that are no query, [texts, NEIGHBOURS]."""
    firsts = {
        probe.text: at
        for at, probe in reversed(list(enumerate(probes)))
        if probe.prompt_name != QUERY
    }
    rows = sorted(firsts.values())
    is_itself = torch.tensor([[probe.text == probes[at].text for at in rows] for probe in probes])
    similarity = (vectors @ index[rows].T).masked_fill(is_itself, -2)
    return similarity.topk(min(NEIGHBOURS, len(rows))).indices


def _of_logits(
    encoding: Encoding,
    probes: Sequence[Probe],
    expected: Sequence[Tensor],
    actual: Sequence[Tensor],
) -> list[Figure]:
    before = [log_probabilities(each.double(), encoding) for each in expected]
    after = [log_probabilities(each.double(), encoding) for each in actual]
    pairs = zip(before, after, strict=True)
    kls = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs])
    if encoding.kind == RERANKER:
        value = _rank_agreement(probes, torch.cat(list(expected)), torch.cat(list(actual)))
        agreement = Figure("rank_agreement", "rank agreement", "min_rank_agreement", value)
    else:
        value = _label_agreement(encoding, before, after)
        agreement = Figure("label_agreement", "label agreement", "min_label_agreement", value)
    return [
        Figure("label_kl", "mean KL", "max_label_kl", float(kls.mean())),
        agreement,
        Figure("label_kl_worst", "worst KL", "max_worst_label_kl", float(kls.max())),
    ]


def _rank_agreement(probes: Sequence[Probe], expected: Tensor, actual: Tensor) -> float:
    """The share of the pairs of one query's documents that are in the original's order."""
    queries = [parts_of(probe.text)[0] for probe in probes]
    compete = torch.tensor([[one == other for other in queries] for one in queries])
    is_above = compete & (expected[:, None] > expected)
    return float((actual[:, None] > actual)[is_above].double().mean()) if is_above.any() else 1.0


def _label_agreement(encoding: Encoding, before: list[Tensor], after: list[Tensor]) -> float:
    """Over texts. For a token classifier, over tokens to which either gives an uncommon label."""
    expected = torch.cat([each.argmax(-1).view(-1, each.shape[-2]) for each in before])
    actual = torch.cat([each.argmax(-1).view(-1, each.shape[-2]) for each in after])
    same = (expected == actual).all(-1)
    if encoding.kind == TAGGER:
        common = expected.flatten().mode().values
        telling = ((expected != common) | (actual != common)).flatten()
        same = same[telling] if telling.sum() >= MANY else same
    return float(same.double().mean())
