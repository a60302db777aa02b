"""Gate 6: a trimmed model is the original on the tokens that it keeps.

The other gates hold the artifact to that trimmed model. Here, tokens are matched by their text, so
nothing rests on how they were renumbered.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Final

import torch
from torch import Tensor

from edgeproof.checkpoint.lead import Lead, choose_lead, first_scored
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import kl_between
from edgeproof.checks.original import final_states, logits_of
from edgeproof.checks.probes import passage
from edgeproof.checks.scoring import BLOCK
from edgeproof.checks.token_ids import Texts, contrast, encoded, rendered
from edgeproof.config.gates import BUDGETS
from edgeproof.records.evidence import Evidence, Measurement, confirm

GATE: Final = "vocabulary"
LOGITS = "the trimmed model gives the original's logits for the kept tokens"
MADE = "each kept token is still made from its text"
DECODES = "text comes back from its tokens as before"
ENDS = "it starts and stops with the original's tokens"
PROBES = ("prose", "code", "languages")
WINDOW, TOKENS, COMPARED = 256, 1024, 96


@dataclass(frozen=True)
class Side:
    model: Any
    tokenizer: Tokenizer

    @cached_property
    def lead(self) -> Lead:
        return choose_lead(self.model, self.tokenizer)


def predictions(side: Side, texts: Sequence[str], tokens: int) -> Iterator[Tensor]:
    """Logits at the first positions of each text, up to `tokens` in all: [positions, rows]."""
    rows, limit = _readable(side), _window(side)
    for text in texts:
        own = side.tokenizer.opening(text)[len(side.tokenizer.prefix) :]
        lead = side.lead.before(own, side.tokenizer)
        start = first_scored(lead)
        fed = [token for token in lead + own if token < rows][: min(limit, start + tokens)]
        if len(fed) > start:
            tokens -= len(fed) - start
            for states in final_states(side.model, fed)[start:].split(BLOCK):
                yield logits_of(side.model, states)
        if not tokens:
            return


def check_vocabulary(whole: Side, trimmed: Side, own: Mapping[str, Sequence[str]]) -> Evidence:
    """`own` has samples of the user's text, by the file's role."""
    before, after = whole.tokenizer.backend.get_vocab(), trimmed.tokenizer.backend.get_vocab()
    old = [before[text] for text in sorted(after, key=after.__getitem__)]
    rows = torch.tensor(old[: trimmed.model.config.vocab_size])
    metrics: dict[str, float] = {
        "vocabulary": len(rows),
        "vocabulary_original": whole.model.config.vocab_size,
    }
    for kind, texts in ({name: [passage(name)] for name in PROBES} | dict(own)).items():
        shares = (each.softmax(-1)[:, rows].sum(-1) for each in predictions(whole, texts, TOKENS))
        if kept := [share for each in shares for share in each.tolist()]:
            metrics[f"cut_probability_{kind}"] = max(0, 1 - fmean(kept))
            metrics[f"length_ratio_{kind}"] = _length(trimmed, texts) / _length(whole, texts)
    return Evidence(
        measurements=(
            _same_logits(whole, trimmed, old, rows),
            *_same_text(whole.tokenizer, trimmed.tokenizer, old),
            _same_ends(whole.tokenizer, trimmed.tokenizer, old),
        ),
        metrics=dict(metrics),
    )


def _readable(side: Side) -> int:
    """The rows of its shortest table. Gemma 3n's per-layer one ends before its image tokens."""
    sizes = side.model.config.to_dict().items()
    return min(size for key, size in sizes if "vocab_size" in key and type(size) is int and size)


def _window(side: Side) -> int:
    return min(WINDOW, getattr(side.model.config, "max_position_embeddings", None) or WINDOW)


def _length(side: Side, texts: Sequence[str]) -> int:
    return max(1, sum(len(side.tokenizer.encode(text)) for text in texts))


def _same_logits(whole: Side, trimmed: Side, old: list[int], rows: Tensor) -> Measurement:
    """On prose, and then on tokens from all over the table, since some tables are only read."""
    spread = torch.linspace(0, _readable(trimmed) - 1, COMPARED // 3).long().tolist()
    tokens = trimmed.tokenizer.opening(passage("prose"))[: COMPARED - len(spread)] + spread
    expected, actual = (
        logits_of(side.model, final_states(side.model, fed))
        for side, fed in ((whole, [old[token] for token in tokens]), (trimmed, tokens))
    )
    kl, limit = kl_between(expected[:, rows], actual), BUDGETS["fp32"].max_kl or 0
    return confirm(GATE, LOGITS, kl <= limit, f"their KL is {kl:.3g}")


def _same_text(whole: Tokenizer, trimmed: Tokenizer, old: list[int]) -> Iterator[Measurement]:
    def made(tokenizer: Tokenizer, text: str) -> bool:
        return [each.value for each in tokenizer.backend.model.tokenize(text)] == [text]

    added = whole.backend.get_added_tokens_decoder()
    kept = (whole.backend.id_to_token(token) for token in old if token not in added)
    lost = [text for text in kept if text and not made(trimmed, text) and made(whole, text)]
    yield confirm(GATE, MADE, not lost, f"{len(lost)} are not, as {lost[:3]}")

    texts = Texts(whole.backend, rendered(whole)).all
    before, after = (
        [each.decode(tokens, special=True) for tokens in encoded(each.backend, texts)]
        for each in (whole, trimmed)
    )
    changed = [text[:60] for text, now in zip(before, after, strict=True) if text != now]
    yield confirm(GATE, DECODES, not changed, f"it changes {changed[:1]}")


def _same_ends(whole: Tokenizer, trimmed: Tokenizer, old: list[int]) -> Measurement:
    def ends(tokenizer: Tokenizer) -> list[int]:
        return [*tokenizer.prefix, *tokenizer.backend.encode("").ids, *tokenizer.stop_ids]

    actual = [old[token] if token < len(old) else token for token in ends(trimmed)]
    fault = f"it has {contrast(actual, ends(whole), whole.backend)}"
    return confirm(GATE, ENDS, actual == ends(whole), fault)
