"""What the artifact writes by itself is text the original would accept, and it stops.

Free-running text departs from the original's by chance even in a good artifact, so nothing here
compares texts. Probabilities are compared, on the same prefix.
"""

import gc
from collections.abc import Callable
from typing import Final

import torch
from torch import Tensor

from edgeproof.checkpoint.sampling import draw
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.cases import Case, kept_share
from edgeproof.checks.divergence import kl_measurement
from edgeproof.checks.long_context import NO_WINDOW
from edgeproof.checks.probes import LONG_QUESTION
from edgeproof.checks.reference import Probes, Reference
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import expected_for, score, stepwise
from edgeproof.checks.turns import check_turns
from edgeproof.errors import RunnerError
from edgeproof.process.count import between, counted
from edgeproof.records.evidence import Evidence, Measurement, Sample, confirm, not_applicable

GATE: Final = "generation"
SCORED = 128
SHORTEST = 384
TEMPERATURE = 0.8


def check_generation(
    load: Callable[[], Runner], reference: Reference, tokenizer: Tokenizer
) -> Evidence:
    probes = reference.probes
    runner = load()
    fresh = _conversation(runner, probes)
    with between(0.05, 0.6):
        tokens, logits = _long_answer(runner, probes)
    stopping = _stop_probability(runner, reference)
    differences = (_conversation(runner, probes) - fresh).abs().amax(-1)
    turns = check_turns(runner, probes)
    missing = [token for token in probes.stop_ids if token not in runner.stop_ids]
    del runner  # The original's layers are about to be needed.
    gc.collect()

    scores = score(iter(logits.items()), expected_for(reference.model, tokens), tokens)
    past = [each for each in scores if probes.window and each.position >= probes.window]
    answer = tokens[len(probes.long_prompt) :]
    grams = [tuple(answer[index : index + 4]) for index in range(len(answer) - 3)]
    names = ", ".join(f"{token} ({tokenizer.decode([token], special=True)})" for token in missing)
    return Evidence(
        measurements=(
            kl_measurement(GATE, "KL of its own long answer", scores),
            kl_measurement(GATE, "KL of that answer past the window", past, NO_WINDOW),
            confirm(GATE, "stop tokens", not missing, f"it does not stop at token {names}"),
            stopping,
            Measurement(
                gate=GATE,
                name="largest logit change from a fresh to a later conversation",
                value=float(differences.max()),
                limit="max_state_difference",
                position=len(probes.answers[0].prompt) - 1 + int((differences != 0).int().argmax()),
            ),
            turns,
        ),
        metrics={"repetition": 1 - len(set(grams)) / len(grams)},
        samples=(Sample(prompt=LONG_QUESTION, original=None, artifact=tokenizer.decode(answer)),),
    )


def _conversation(runner: Runner, probes: Probes) -> Tensor:
    answer = probes.answers[0]
    tokens = answer.prompt + answer.tokens[:8]
    steps = stepwise(runner, tokens, range(len(answer.prompt) - 1, len(tokens)))
    return torch.stack([logits for _, logits in steps])


def _long_answer(runner: Runner, probes: Probes) -> tuple[list[int], dict[int, Tensor]]:
    """Sampled, since a greedy loop is easy to predict, and not allowed to stop."""
    past_prompt = len(probes.long_prompt) + 2 * SCORED
    past_window = (probes.window or 0) + SCORED
    length = min(probes.context, max(SHORTEST, past_prompt, past_window))
    tokens = list(probes.long_prompt)
    first = len(probes.long_prompt) - 1
    spread = range(first, length, max(1, (length - first) // SCORED + 1))
    generator = torch.Generator().manual_seed(0)
    kept = {}
    runner.reset()
    fed = list(tokens)
    for position in counted(range(first, length)):
        logits = runner.feed(fed)[-1]
        if not logits.isfinite().all():
            raise RunnerError(f"its logits are NaN or infinite at position {position}", position)
        if position in spread or position >= length - SCORED:
            kept[position] = logits
        tempered = logits / TEMPERATURE
        tempered[[token for token in probes.stop_ids if token < len(logits)]] = -torch.inf
        fed = draw(tempered[None], generator).tolist()
        tokens += fed
    return tokens[:length], kept


def _stop_probability(runner: Runner, reference: Reference) -> Measurement:
    probes = reference.probes
    name = "probability of stopping, over the original's"
    if not probes.finished_turns:
        return not_applicable(GATE, name, "there is no chat template")
    cases = []
    for index, turn in enumerate(probes.finished_turns):
        runner.reset()
        both = (reference.logits(f"turn{index}", [len(turn) - 1]), runner.feed(turn))
        stopping = (float(each[-1].softmax(-1)[probes.stop_ids].sum()) for each in both)
        cases.append(Case(len(turn) - 1, *stopping))
    return kept_share(GATE, name, "min_stop_ratio", cases, "stops")
