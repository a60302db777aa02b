"""On short texts of several kinds, the artifact predicts what the original predicts."""

from functools import partial
from os.path import commonprefix

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.decoding import greedy
from edgeproof.checks.divergence import kl_measurement, mean_kl, summary
from edgeproof.checks.reference import ANSWER_TOKENS, Reference
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import everywhere, score
from edgeproof.records.evidence import Evidence, Measurement, Sample, confirm, not_applicable

ANSWERS = "it answers where the original does"


def check_parity(runner: Runner, reference: Reference, tokenizer: Tokenizer) -> Evidence:
    probes = reference.probes
    by_kind = {}
    for name, tokens in probes.passages.items():
        scores = score(everywhere(runner, tokens), partial(reference.logits, name), tokens)
        by_kind[name] = scores[probes.starts[name] :]
    by_kind["prose"] += by_kind.pop("essay")
    scores = [each for kind in by_kind.values() for each in kind]
    metrics = summary(scores) | {f"kl_{name}": mean_kl(kind) for name, kind in by_kind.items()}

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

    measured = partial(Measurement, gate="parity")
    return Evidence(
        measurements=(
            kl_measurement("parity", "mean KL", scores),
            measured(name="top-1 agreement", value=metrics["top1"], limit="min_top1"),
            measured(
                name="perplexity ratio",
                value=metrics["perplexity_ratio"],
                limit="max_perplexity_ratio",
            ),
            measured(
                name="greedy answers that differ",
                value=len(departures),
                limit="identical_greedy",
                position=min(departures, default=None),
            ),
            confirm("parity", ANSWERS, not all(silent), "it stops before its first token")
            if silent
            else not_applicable("parity", ANSWERS, "the original stops at once"),
        ),
        metrics=dict(metrics),
        samples=tuple(samples),
        warnings=tuple(probes.warnings),
    )
