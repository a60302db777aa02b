"""How cards and reports name and print what was measured."""

from collections.abc import Mapping

LABELS = {
    "task_score": "Task score",
    "task_score_original": "Task score of the original",
    "task_agreement": "Same answer as the original",
    "kl": "Mean KL from the original, nats",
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
    "cut_probability_prose": "Probability cut, on prose",
    "length_ratio_evaluation": "Evaluation text's tokens, over the original's",
    "length_ratio_task": "Task's tokens, over the original's",
    "prefill_tok_s": "Prefill, tokens/s",
    "decode_tok_s": "Decode, tokens/s",
}


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def setting(value: object) -> str:
    """The value of a key in `gates`."""
    if isinstance(value, list | tuple):
        return ", ".join(value) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def figures(metrics: Mapping[str, float | None]) -> dict[str, str]:
    """Label and text of each figure that was measured."""
    texts = {
        name: percent(value) if name.startswith(("top1", "task_", "cut_")) else number(value)
        for name in LABELS
        if (value := metrics.get(name)) is not None
    }
    if "kl" in texts and (error := metrics.get("kl_error")) is not None:
        texts["kl"] += f" ± {error:.2g}"
    return {LABELS[name]: text for name, text in texts.items()}
