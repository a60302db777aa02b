"""The limits that an artifact must stay within."""

import re
from typing import Any, Literal

from pydantic import Field, model_validator

from edgeproof.config.programs import ProgramNames
from edgeproof.config.settings import Settings

Budget = Literal["fp32", "fp16", "8bit", "4bit", "awq-gemm", "task"]
ASSIGNMENT = re.compile(r"(?:\A|[\s,;]+)(?:gates\.)?([\w-]+)\s*[=:]\s*")


class Gates(Settings):
    """A limit that is left out comes from the recipe's budget."""

    max_kl: float | None = Field(default=None, gt=0)
    """Mean KL(original ‖ artifact), in nats."""
    min_top1: float | None = Field(default=None, ge=0, le=1)
    max_perplexity_ratio: float | None = Field(default=None, ge=1)
    identical_greedy: bool | None = None
    max_late_ratio: float | None = Field(default=None, ge=1)
    """A passage's KL at the end of the context, over its KL at the start."""
    late_floor: float | None = Field(default=None, ge=0)
    """A late KL below this passes whatever the ratio."""
    min_recall_ratio: float | None = Field(default=None, ge=0, le=1)
    min_stop_ratio: float | None = Field(default=None, ge=0, le=1)
    max_state_difference: float | None = Field(default=None, ge=0)
    max_runtime_kl: float | None = Field(default=None, gt=0)
    """Between two runtimes, or two batch rows, on the same file."""
    min_fp16_headroom: float | None = Field(default=None, ge=1)
    max_buffer_mib: float | None = Field(default=None, gt=0)
    """An ONNX file's largest buffer at the full context. Every WebGPU adapter can bind 128."""
    max_evaluation_kl: float | None = Field(default=None, gt=0)
    """On the evaluation rows' answers, or on all of their text if they have none."""
    max_task_drop: float | None = Field(default=None, ge=0, le=1)
    """The original's score less the artifact's, or the share of answers that differ from its."""
    min_task_score: float | None = Field(default=None, ge=0, le=1)
    max_vocabulary_loss: float | None = Field(default=None, ge=0)
    """How much a smaller vocabulary may add to a text's loss, as a share of the original's."""
    min_cosine: float | None = Field(default=None, ge=0, le=1)
    """The mean, between an embedding model's vectors and its original's."""
    min_worst_cosine: float | None = Field(default=None, ge=0, le=1)
    min_neighbour_overlap: float | None = Field(default=None, ge=0, le=1)
    """The share of the original's nearest neighbours that it finds."""
    min_rank_agreement: float | None = Field(default=None, ge=0, le=1)
    """The share of pairs of documents that a reranker orders as its original does."""
    min_label_agreement: float | None = Field(default=None, ge=0, le=1)
    max_label_kl: float | None = Field(default=None, gt=0)
    """The mean over texts, of a classifier's or a reranker's probabilities."""
    max_worst_label_kl: float | None = Field(default=None, gt=0)
    require: ProgramNames | None = None
    """Programs that a job cannot go without, though they are optional or waived."""
    waive: ProgramNames | None = None
    """Programs that a job may go without. Their checks are then recorded as `not run`."""

    @model_validator(mode="wrap")
    @classmethod
    def _from_text(cls, value: Any, validate: Any) -> Any:
        """Accept "max_kl=0.1, min_top1=0.9", or a list of such texts."""
        texts = [value] if isinstance(value, str) else value
        if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
            value = {key: given for text in texts for key, given in _assignments(text).items()}
        return validate(value)

    def over(self, defaults: "Gates") -> "Gates":
        return defaults.but(**self.model_dump(exclude_none=True))

    def changed_from(self, defaults: "Gates") -> dict[str, Any]:
        """The default of each limit that has another value here."""
        limits = defaults.model_dump(exclude={"require", "waive"}, exclude_none=True)
        return {key: value for key, value in limits.items() if getattr(self, key) != value}


def _assignments(text: str) -> dict[str, str]:
    before, *parts = ASSIGNMENT.split(text.strip(" \t\r\n,;"))
    keys = [key.lower().replace("-", "_") for key in parts[0::2]]
    values = parts[1::2]
    if before or not all(values):
        raise ValueError(f"give KEY=VALUE, such as min_task_score=0.9, not {text.strip()!r}.")
    return dict(zip(keys, values, strict=True))


ENCODER_LIMITS = {
    "min_cosine": (0.99999, 0.9995, 0.995, 0.98),
    "min_worst_cosine": (0.9999, 0.998, 0.98, 0.93),
    "min_neighbour_overlap": (0.99, 0.95, 0.88, 0.75),
    "min_rank_agreement": (0.99, 0.98, 0.93, 0.85),
    "min_label_agreement": (0.99, 0.97, 0.92, 0.8),
    "max_label_kl": (1e-5, 1e-3, 0.01, 0.05),
    "max_worst_label_kl": (1e-4, 0.01, 0.2, 1.0),
}
"""For 32, 16, 8 and 4 bits."""


def _budget(bits: int, kl: float, top1: float, perplexity: float) -> Gates:
    column = (32, 16, 8, 4).index(bits)
    return Gates(
        max_kl=kl,
        min_top1=top1,
        max_perplexity_ratio=perplexity,
        identical_greedy=False,
        max_late_ratio=2,
        late_floor=kl / 5,
        min_recall_ratio=0.5,
        min_stop_ratio=0.5,
        max_state_difference=1e-3,
        max_runtime_kl=min(kl, 0.05),
        min_fp16_headroom=4,
        max_buffer_mib=128,
        max_task_drop=0.03,
        max_vocabulary_loss=0.1,
        require=(),
        waive=(),
    ).but(**{key: limits[column] for key, limits in ENCODER_LIMITS.items()})


BUDGETS: dict[str, Gates] = {
    "fp32": _budget(32, 1e-5, 0.99, 1.001).but(identical_greedy=True),
    "fp16": _budget(16, 1e-3, 0.97, 1.01),
    "8bit": _budget(8, 0.05, 0.88, 1.10),
    "4bit": _budget(4, 0.20, 0.76, 1.35),
    "awq-gemm": _budget(4, 0.30, 0.70, 1.50),
}
"""The budget `task` has no limits of its own: see `Recipe.default_gates`."""
BUDGET_OF_BITS = {4: "4bit", 8: "8bit", 16: "fp16", 32: "fp32"}
