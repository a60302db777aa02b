"""A trimmed model is the original on the tokens that it keeps, and misses the rest little.

The other gates hold the artifact to that trimmed model. Here, tokens are matched by their text, so
nothing rests on how they were renumbered.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import torch
from torch import Tensor

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import kl_between
from edgeproof.checks.original import final_states, logits_of
from edgeproof.checks.probes import passage
from edgeproof.checks.token_ids import Texts, contrast, encoded, rendered
from edgeproof.checks.trimming import Side, cost_of
from edgeproof.config.gates import BUDGETS
from edgeproof.config.languages import LANGUAGES
from edgeproof.process.count import parts
from edgeproof.records.evidence import Evidence, Measurement, confirm

GATE: Final = "vocabulary"
LOGITS = "the trimmed model gives the original's logits for the kept tokens"
MADE = "each kept token is still made from its text"
DECODES = "text comes back from its tokens as before"
ENDS = "it starts and stops with the original's tokens"
PROBES = ("prose", "code", "languages")
COMPARED = 96


def check_vocabulary(whole: Side, trimmed: Side, judged: Mapping[str, Sequence[str]]) -> Evidence:
    """`judged` has the texts on which the loss has a limit, by a file's role or a language's code.

    The loss on the probes is only reported, since the vocabulary need not be for their languages.
    """
    before = whole.tokenizer.backend.get_vocab()
    after = trimmed.tokenizer.backend.get_vocab()
    old = [before[text] for text in sorted(after, key=after.__getitem__)]
    rows = torch.tensor(old[: trimmed.model.config.vocab_size])
    measurements = [
        _same_logits(whole, trimmed, old, rows),
        *_same_text(whole.tokenizer, trimmed.tokenizer, old),
        _same_ends(whole.tokenizer, trimmed.tokenizer, old),
    ]
    metrics: dict[str, float] = {
        "vocabulary": len(rows),
        "vocabulary_original": whole.model.config.vocab_size,
    }
    probes = {name: [passage(name)] for name in PROBES}
    losses = []
    for kind, texts in parts((probes | dict(judged)).items()):
        cost = cost_of(whole, trimmed, rows, texts)
        if not cost:
            continue
        metrics[f"vocabulary_loss_{kind}"] = cost.loss
        metrics[f"cut_probability_{kind}"] = cost.cut_probability
        metrics[f"length_ratio_{kind}"] = cost.length_ratio
        if kind in judged:
            measurements.append(_loss_measurement(kind, cost.loss))
            losses.append(cost.loss)
    if losses:
        metrics["vocabulary_loss"] = max(losses)
    return Evidence(measurements=tuple(measurements), metrics=dict(metrics))


def _loss_measurement(kind: str, loss: float) -> Measurement:
    text = LANGUAGES[kind].capitalize() if kind in LANGUAGES else f"the {kind} text"
    return Measurement(
        gate=GATE,
        name=f"loss that trimming adds on {text}",
        value=loss,
        limit="max_vocabulary_loss",
    )


def _same_logits(whole: Side, trimmed: Side, old: list[int], rows: Tensor) -> Measurement:
    """On prose, and then on tokens from all over the table, since some tables are only read."""
    spread = torch.linspace(0, trimmed.readable - 1, COMPARED // 3).long().tolist()
    tokens = trimmed.tokenizer.opening(passage("prose"))[: COMPARED - len(spread)] + spread
    expected, actual = (
        logits_of(side.model, final_states(side.model, fed))
        for side, fed in ((whole, [old[token] for token in tokens]), (trimmed, tokens))
    )
    kl = kl_between(expected[:, rows], actual)
    limit = BUDGETS["fp32"].max_kl or 0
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
