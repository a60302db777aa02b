"""The model that a stage works on."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from transformers import PreTrainedModel

from edgeproof.checkpoint.load import check_finite
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.source import locate
from edgeproof.kinds import KINDS
from edgeproof.stages.context import check_context
from edgeproof.stages.records import StageInput
from edgeproof.workspace import Workspace


def checkpoint_of(given: StageInput) -> Checkpoint:
    """The trimmed checkpoint, if the stage needs `trim` and the job has it. Else the user's."""
    whole = given.plan.checkpoint
    if "trim" not in given.inputs:
        return whole
    trimmed = locate(str(given.inputs["trim"]), Workspace.open())
    return trimmed.but(name=whole.name, chat_template_kwargs=whole.chat_template_kwargs)


def load(given: StageInput, generating: bool = False) -> PreTrainedModel:
    """That checkpoint's model. One that is `generating` takes more memory, and is faster."""
    load_model = resolve_name(KINDS[given.plan.kind].load)
    model: PreTrainedModel = load_model(checkpoint_of(given), generating, given.plan.context)
    return model


def load_checked(given: StageInput, generating: bool = False) -> PreTrainedModel:
    """The model for a job's first stages, which refuse weights or a context that cannot work."""
    model = load(given, generating)
    check_finite(given.plan.checkpoint.name, model)
    limit = getattr(model.config, "max_position_embeddings", None)  # It may be a default.
    check_context(given.plan.context, limit, given.plan.checkpoint)
    return model


def function_of_kind(given: StageInput) -> Callable[..., Any]:
    """What the job's kind of model does in this stage."""
    function: Callable[..., Any] = resolve_name(KINDS[given.plan.kind].functions[given.stage])
    return function
