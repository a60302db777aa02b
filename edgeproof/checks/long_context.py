"""The artifact stays right up to the last position, however the text is fed to it."""

import math
from functools import partial
from itertools import accumulate, cycle, islice
from typing import Final

from edgeproof.checks.cases import Case, kept_share
from edgeproof.checks.divergence import Score, kl_measurement, mean_kl
from edgeproof.checks.reference import Probes, Reference
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import everywhere, score, stepwise
from edgeproof.errors import RunnerError
from edgeproof.process.count import between, counted
from edgeproof.records.evidence import Evidence, Measurement, confirm

GATE: Final = "long-context"
SAMPLES = 128
"""Positions behind each mean. With fewer, a good quantised file would sometimes fail by chance."""
NO_WINDOW = "the model has no sliding window within the context"
SHORT_WINDOW = "the window ends before the model's turn begins"


def check_long_context(runner: Runner, reference: Reference) -> Evidence:
    probes = reference.probes
    tokens = probes.long
    window = probes.window
    last = probes.context - 1
    expected = partial(reference.logits, "long")
    mean = partial(kl_measurement, GATE, why_none=NO_WINDOW)

    start = probes.starts["long"]
    early = score(
        everywhere(runner, probes.early), partial(reference.logits, "prose"), probes.early
    )[start:]
    late_span = range(probes.late_start + start + 1, probes.late_start + len(probes.early))
    boundary = _within(probes, (window or 0) - SAMPLES // 4, SAMPLES) if window else range(0)
    ends = {*_uneven(last, 2 * SAMPLES), *boundary, *late_span, last}
    kept = {*ends, *probes.recalls}
    with between(0.1, 0.9):
        scored = score(counted(stepwise(runner, tokens, kept), len(kept)), expected, tokens)
    scores = [each for each in scored if each.position in ends and each.position >= start]
    late = [each for each in scores if each.position in late_span]
    before = [each for each in early + scores if window and each.position < window]
    after = [each for each in scores if window and each.position >= window]

    measurements = [
        mean("KL over the whole context", scores),
        mean("KL before the window", before, why_none=SHORT_WINDOW if window else NO_WINDOW),
        mean("KL after the window", after),
        mean("KL token by token across the window", [s for s in scores if s.position in boundary]),
        Measurement(
            gate=GATE,
            name="KL of a passage placed late, over its KL placed early",
            value=mean_kl(late),
            baseline=mean_kl(early[1:]),
            limit="max_late_ratio",
            position=late_span.start,
        ),
        _recall(reference, [each for each in scored if each.position in probes.recalls]),
    ]
    feeds = {
        "KL after one long prompt": _long_prompt(probes),
        "KL in chunks that straddle a cache wrap": _straddling(probes),
    }
    for name, steps in feeds.items():
        try:
            fed = score(stepwise(runner, tokens, steps), expected, tokens)
            measurements.append(mean(name, [each for each in fed if each.position >= start]))
        except RunnerError as error:
            measurements.append(confirm(GATE, name, False, str(error), error.position))
    sides = {"kl_before_window": before, "kl_after_window": after}
    return Evidence(
        measurements=tuple(measurements),
        metrics={name: mean_kl(side) for name, side in sides.items() if side},
    )


def _within(probes: Probes, start: int, count: int) -> range:
    start = max(0, min(start, probes.context - count))
    return range(start, min(start + count, probes.context))


def _uneven(last: int, count: int) -> list[int]:
    """About `count` step ends up to `last`, with steps of many sizes."""
    unit = last / count / 4
    sizes = (max(1, round(unit * weight)) for weight in cycle((1, 7, 2, 5, 3, 6)))
    return [end for end in islice(accumulate(sizes), 2 * count) if end <= last]


def _long_prompt(probes: Probes) -> range:
    """One step of three quarters of the context, and past the window; then token by token."""
    length = max(probes.context * 3 // 4, (probes.window or 0) + 1)
    start = max(min(length, probes.context - SAMPLES), probes.context // 2, probes.window or 0)
    return range(start, min(start + SAMPLES, probes.context))


def _straddling(probes: Probes) -> set[int]:
    """Chunks shorter and longer than the window, each followed by single steps."""
    window = probes.window
    if not window:
        return set()
    first = max(0, window - 6)
    singles = max(2, min(window // 4, SAMPLES // 2))
    ends = set[int]()
    last = first
    sizes = cycle((13, window * 4 // 3 + 1, window * 3 // 4 + 1))
    while len(ends) < SAMPLES and last < probes.context - 1:
        start = min(last + next(sizes), probes.context - 1)
        last = min(start + singles, probes.context) - 1
        ends.update(range(start, last + 1))
    return ends | set(range(max(0, first - (SAMPLES - len(ends))), first)) | {first}


def _recall(reference: Reference, cued: list[Score]) -> Measurement:
    def case(at: Score) -> Case:
        answer = reference.probes.long[at.position + 1]
        original = float(reference.logits("long", [at.position])[0].softmax(-1)[answer])
        return Case(at.position, original, original * math.exp(-at.loss_gap))

    name = "probability of early facts, over the original's"
    return kept_share(GATE, name, "min_recall_ratio", map(case, cued), "recalls")
