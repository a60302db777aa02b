"""Warn of an original that is itself broken. An artifact that follows it passes every gate."""

import math
from collections.abc import Iterator

from transformers import PreTrainedModel

from edgeproof.checkpoint.lead import Lead
from edgeproof.checkpoint.stop_strings import stop_strings
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks.cases import LIKELY
from edgeproof.checks.original import final_states, logits_of
from edgeproof.checks.probes import SHORT_EXCHANGES

ABSURD = 2 / 3
"""Of the loss of guessing among all tokens. Small trained models have about a third."""


def loss_warnings(lead: Lead, vocabulary: int) -> list[str]:
    warnings = []
    if lead.in_turn:
        warnings.append(
            "The original models text only inside its own turn: its perplexity is "
            f"{_perplexity(lead.loss)} there, and {_perplexity(lead.raw_loss)} on raw text. "
            "It was checked inside its turn, so always prompt it through its chat template."
        )
    if lead.loss > ABSURD * math.log(vocabulary):
        warnings.append(
            f"The original's own perplexity on plain English is {_perplexity(lead.loss)}, where "
            "a general model's is under 100. Unless it was trained for one narrow task, its "
            "weights, config or tokenizer are wrong, and the checks show only that this file "
            "follows it."
        )
    return warnings


def stop_warnings(model: PreTrainedModel, tokenizer: Tokenizer, context: int) -> list[str]:
    if not tokenizer.template or stop_strings(tokenizer):
        return []
    for turn in _finished_turns(tokenizer):
        states = final_states(model, tokenizer.ending(turn, context))
        logits = logits_of(model, states[-1:])[0]
        if logits.softmax(-1)[tokenizer.stop_ids].sum() >= LIKELY:
            return []
    stops = ", ".join(tokenizer.decode([token], special=True) for token in tokenizer.stop_ids)
    return [
        f"The original ends none of {len(SHORT_EXCHANGES)} short answers with a stop token "
        f"({stops or 'it has none'}), so this file's answers may never end. Its end-of-turn token "
        "may be untrained: fine-tune with that token in the labels, and with its rows of the "
        "embedding and the head trainable."
    ]


def _finished_turns(tokenizer: Tokenizer) -> Iterator[list[int]]:
    """After the prompt, and as the template writes an answer, which closes any open thought."""
    for question, answer in SHORT_EXCHANGES:
        prompted = tokenizer.render([user(question)]) + answer
        written = tokenizer.render([user(question), assistant(answer)], answer=False)
        for text in dict.fromkeys([prompted, written.rpartition(answer)[0] + answer]):
            yield tokenizer.encode(text)


def _perplexity(loss: float) -> str:
    return f"{math.exp(min(loss, 30)):,.0f}"
