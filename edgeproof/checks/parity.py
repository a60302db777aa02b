"""On short texts of several kinds, the artifact predicts what the original predicts."""

from functools import partial
from os.path import commonprefix

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.decoding import greedy
from edgeproof.checks.divergence import Score, kl_measurement, mean_kl, summary
from edgeproof.checks.reference import ANSWER_TOKENS, Reference
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import everywhere, score
from edgeproof.process.count import counted
from edgeproof.records.evidence import Evidence, Measurement, Sample, confirm, not_applicable

ANSWERS = "it answers where the original does"


def check_parity(runner: Runner, reference: Reference, tokenizer: Tokenizer) -> Evidence:
    probes = reference.probes
    by_kind = {}
    for name, tokens in counted(probes.passages.items()):
        scores = score(everywhere(runner, tokens), partial(reference.logits, name), tokens)
        by_kind[name] = scores[probes.starts[name] :]
    close = closeness_by_kind(by_kind)

    samples = []
    departures = []
    silent = []
    for answer in probes.answers:
        tokens = greedy(runner, answer.prompt, probes.stop_ids, ANSWER_TOKENS)
        original = tokenizer.decode(answer.tokens)
        artifact = tokenizer.decode(tokens)
        samples.append(Sample(prompt=answer.question, original=original, artifact=artifact))
        silent += [not tokens] if answer.tokens else []
        if tokens != answer.tokens:
            shared = commonprefix([tokens, answer.tokens])
            departures.append(len(answer.prompt) + len(shared) - 1)

    return close + Evidence(
        measurements=(
            Measurement(
                gate="parity",
                name="greedy answers that differ",
                value=len(departures),
                limit="identical_greedy",
                position=min(departures, default=None),
            ),
            confirm("parity", ANSWERS, not all(silent), "it stops before its first token")
            if silent
            else not_applicable("parity", ANSWERS, "the original stops at once"),
        ),
        metrics={"kl_first": close.metrics["kl"]},  # Longer probes replace `kl`, and not this.
        samples=tuple(samples),
        warnings=tuple(probes.warnings),
    )


def closeness_by_kind(by_kind: dict[str, list[Score]]) -> Evidence:
    """The checks and figures of all the passages together, and the KL of each kind of text."""
    kinds = by_kind | {"prose": by_kind["prose"] + by_kind["essay"]}
    del kinds["essay"]
    scores = [each for kind in kinds.values() for each in kind]
    metrics = summary(scores) | {f"kl_{name}": mean_kl(kind) for name, kind in kinds.items()}
    metrics["parity_tokens"] = len(scores)
    return Evidence(measurements=closeness(scores), metrics=dict(metrics))


def closeness(scores: list[Score], where: str = "") -> tuple[Measurement, ...]:
    """KL, top-1 and perplexity. `where` ends each check's name."""
    figures = summary(scores)
    measured = partial(Measurement, gate="parity")
    return (
        kl_measurement("parity", f"mean KL{where}", scores),
        measured(name=f"top-1 agreement{where}", value=figures["top1"], limit="min_top1"),
        measured(
            name=f"perplexity ratio{where}",
            value=figures["perplexity_ratio"],
            limit="max_perplexity_ratio",
        ),
    )
