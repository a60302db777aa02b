"""How cards and reports name and print what was measured."""

from collections.abc import Mapping
from dataclasses import dataclass

from edgeproof.config.languages import LANGUAGES
from edgeproof.records.encoding import CLASSIFIER, EMBEDDER, RERANKER, TAGGER
from edgeproof.records.manifest import DEFAULT_KIND
from edgeproof.records.task import Pair

LABELS = {
    "task_score": "Task score",
    "task_score_original": "Task score of the original",
    "task_agreement": "Agreement with the original's answers",
    "vocabulary_loss": "Loss that the smaller vocabulary adds, at worst",
    "kl": "Mean KL from the original, nats",
    "cosine": "Mean cosine with the original's vectors",
    "cosine_worst": "Worst cosine",
    "neighbour_overlap": "The original's nearest neighbours that it finds",
    "index_overlap": "The same, in an index that the original built",
    "rank_agreement": "Pairs of documents in the original's order",
    "label_agreement": "Same label as the original",
    "label_kl": "Mean KL from the original's probabilities, nats",
    "label_kl_worst": "Worst KL",
    "kl_task": "Mean KL on the task's rows",
    "top1_task": "Same next token on the task's rows",
    "kl_apart": "Mean KL on the probes kept apart",
    "top1_apart": "Same next token on the probes kept apart",
    "kl_median": "Median KL",
    "kl_p99": "99th percentile KL",
    "kl_max": "Highest KL",
    "top1": "Same next token as the original",
    "perplexity_ratio": "Perplexity over the original's",
    "kl_prose": "KL on prose",
    "kl_chat": "KL on chat",
    "kl_code": "KL on code",
    "kl_languages": "KL on other languages",
    "kl_before_window": "KL before the window",
    "kl_after_window": "KL after the window",
    "kl_evaluation": "KL on the evaluation text",
    "kl_answers": "KL on its answers",
    "repetition": "Repetition",
    "size_mb": "Size, MB",
    "bits_per_weight": "Bits per weight",
    "vocabulary": "Tokens kept",
    "prefill_tok_s": "Prefill, tokens/s",
    "decode_tok_s": "Decode, tokens/s",
    "texts_s": "Short texts a second, one at a time",
    "node_texts_s": "The same in Node",
    "wasm_texts_s": "The same in the browser (WASM)",
    "ram_mb": "RAM, MB",
    "node_decode_tok_s": "Decode in Node, tokens/s",
    "wasm_decode_tok_s": "Decode in the browser (WASM), tokens/s",
    "node_load_s": "Loading in Node, seconds",
    "wasm_load_s": "Loading in the browser, seconds",
}
CLOSENESS = {
    DEFAULT_KIND: {"kl": "Mean KL", "top1": "Same next token"},
    EMBEDDER: {"cosine": "Mean cosine", "neighbour_overlap": "Same neighbours"},
    RERANKER: {"label_kl": "Mean KL", "rank_agreement": "Same order"},
    CLASSIFIER: {"label_kl": "Mean KL", "label_agreement": "Same label"},
    TAGGER: {"label_kl": "Mean KL", "label_agreement": "Same label"},
}
"""The two figures that sum up each kind's distance from its original."""
TEXTS = {
    "task": "the task's rows",
    "evaluation": "the evaluation text",
    "calibration": "the calibration text",
    **{code: name.capitalize() for code, name in LANGUAGES.items()},
    "code": "code",
    "prose": "the English probe",
    "languages": "other languages",
}
"""The kinds of text on which a smaller vocabulary is measured."""


@dataclass(frozen=True)
class TrimmingCost:
    """What a smaller vocabulary costs on one kind of text, ready to print."""

    text: str
    loss: str
    cut_probability: str
    length_ratio: str


def trimming_costs(metrics: Mapping[str, float | None]) -> list[TrimmingCost]:
    costs = []
    for kind, text in TEXTS.items():
        if f"length_ratio_{kind}" in metrics:
            loss = metrics.get(f"vocabulary_loss_{kind}")
            cost = TrimmingCost(
                text=text,
                loss="–" if loss is None else f"{loss:+.1%}",
                cut_probability=percent(metrics.get(f"cut_probability_{kind}")),
                length_ratio=number(metrics[f"length_ratio_{kind}"]),
            )
            costs.append(cost)
    return costs


def marks(pair: Pair, which: int) -> list[str]:
    """How one of a row's two answers did: right, wrong or its score, and whether it was cut off."""
    found = []
    if pair.scores:
        score = pair.scores[which]
        found.append({1.0: "right", 0.0: "wrong"}.get(score, f"scores {score:.0%}"))
    if pair.cut_off[which]:
        found.append("cut off")
    return found


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if 0.999 < value < 1:  # A cosine.
        return f"{value:.6g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:z.1%}"


def figure(metric: str, value: float | None) -> str:
    is_share = metric.startswith(("top1", "task_", "vocabulary_"))
    return (
        percent(value) if is_share or metric.endswith(("_overlap", "_agreement")) else number(value)
    )


def setting(value: object) -> str:
    """The value of a key in `gates`."""
    if isinstance(value, list | tuple):
        return ", ".join(value) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def changes(keys: Mapping[str, object]) -> str:
    """Keys of a recipe, as `--set` takes them."""
    return ", ".join(f"{key}={setting(value).replace(', ', ',')}" for key, value in keys.items())


def figures(metrics: Mapping[str, float | None]) -> dict[str, str]:
    """Label and text of each figure that was measured."""
    texts = {
        name: figure(name, value) for name in LABELS if (value := metrics.get(name)) is not None
    }
    if "kl" in texts and (error := metrics.get("kl_error")) is not None:
        texts["kl"] += f" ± {error:.2g}"
    labels = dict(LABELS)
    if metrics.get("vocabulary"):
        labels["kl"] = "Mean KL from the original over the kept tokens, nats"
    return {labels[name]: text for name, text in texts.items()}
