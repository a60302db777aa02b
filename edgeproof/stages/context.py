"""How many positions a job's file holds."""

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.pipeline import DEFAULT_CONTEXT, LEAST_CONTEXT, Job
from edgeproof.errors import InputError


def context_of(job: Job, checkpoint: Checkpoint) -> int:
    """The job's own context, or else the default as far as the model has positions.

    An encoder never reads more than its original does, since that would change its outputs.
    """
    if checkpoint.encoding:
        return min(job.context or DEFAULT_CONTEXT, checkpoint.encoding.limit)
    limit = checkpoint.text_config().get("max_position_embeddings")
    default = min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
    context = job.context or max(LEAST_CONTEXT, default)
    check_context(context, limit, checkpoint)
    return context


def check_context(context: int, limit: int | None, checkpoint: Checkpoint) -> None:
    if limit and 0 < limit < context:  # A config may give -1 for no limit.
        raise InputError(
            f"context: {context} is beyond the {limit} positions of {checkpoint.name}. "
            f"Set context to {limit} or less."
        )


def long_rope_start(checkpoint: Checkpoint, context: int) -> int | None:
    """The length past which LongRoPE takes other angles, if the context goes past it."""
    config = checkpoint.text_config()
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    if "longrope" not in (rope.get("rope_type"), rope.get("type")):
        return None
    start: int = rope.get("original_max_position_embeddings") or context
    return start if context > start else None
