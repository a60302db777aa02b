"""Refuse a format, a key or a limit that does not suit the kind of model."""

from collections.abc import Iterator

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.gates import ENCODER_LIMITS
from edgeproof.config.pipeline import Job
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.records.encoding import CLASSIFIER, EMBEDDER, RERANKER, TAGGER
from edgeproof.records.manifest import FALLBACK

FOR_EVERY_KIND = ("max_task_drop", "min_task_score", "require", "waive")
OF_LOGITS = ("max_label_kl", "max_worst_label_kl")
LIMITS = {
    EMBEDDER: ("min_cosine", "min_worst_cosine", "min_neighbour_overlap"),
    RERANKER: ("min_rank_agreement", *OF_LOGITS),
    CLASSIFIER: ("min_label_agreement", *OF_LOGITS),
    TAGGER: ("min_label_agreement", *OF_LOGITS),
}
ONLY_FOR_WRITING = ("vocabulary", "max_kl", "prefill_chunk", "ring_cache", "cache_bits")
"""Keys of a recipe."""


def check_suits(job: Job, checkpoint: Checkpoint) -> None:
    encoding = checkpoint.encoding
    what = f"{checkpoint.name} is {encoding.noun if encoding else 'a model that writes text'}"
    if encoding:
        _check_format(job.recipe, checkpoint, what)
        for key in _for_writing(job):
            raise InputError(f"{key}: it is for models that write text, and {what}. Remove it.")
    defaults = job.recipe.default_gates
    for key, value in job.gates:
        applies = key in LIMITS[encoding.kind] if encoding else key not in ENCODER_LIMITS
        if value != getattr(defaults, key) and not applies and key not in FOR_EVERY_KIND:
            own = f" Its own are {', '.join(LIMITS[encoding.kind])}." if encoding else ""
            raise InputError(
                f"gates.{key}: {what}, which has no such limit. Remove it, or set it under the "
                f"model that it is for.{own}"
            )


def _check_format(recipe: Recipe, checkpoint: Checkpoint, what: str) -> None:
    fault = FORMATS[recipe.format].refusal_of_encoder(checkpoint, recipe)
    if fault:
        other = "onnx-q4" if recipe.bits == 4 else "onnx-q8"
        raise InputError(f"{what}, which {recipe.name} cannot serve: {fault}. Use {other}.")


def _for_writing(job: Job) -> Iterator[str]:
    recipe = job.recipe
    fields = type(recipe).model_fields
    for key in ONLY_FOR_WRITING:
        if key in fields and getattr(recipe, key) != fields[key].default:
            yield key
    others = {
        f"budget: {recipe.budget}": recipe.budget == "task",
        "route": recipe.route == FALLBACK,
        "scoring": job.scoring,
    }
    yield from (key for key, is_set in others.items() if is_set)
