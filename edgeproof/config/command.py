"""Write a job as the command that runs it, for advice that can be pasted."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from edgeproof.config.gates import Gates
from edgeproof.config.options import RECIPE_OPTIONS
from edgeproof.config.pipeline import DEFAULT_ATTEMPTS, DEFAULT_RECIPE, Job, gates_of
from edgeproof.config.recipe import Recipe, built_in
from edgeproof.config.scoring import Function
from edgeproof.text.names import named_origin
from edgeproof.text.redact import redact

Flags = list[tuple[str, object]]
"""Options without their dashes, each with its value. One whose value is None is left out."""


def command_of(job: Job, **recipe_changes: Any) -> str:
    """The shell's `edgeproof convert …` for this job, with these keys of its recipe changed.

    None unsets a key, and `base` puts the job's own keys on another built-in recipe.
    """
    flags = _recipe_flags(job.recipe, recipe_changes) + _job_flags(job)
    model = f"./{job.model}" if job.model.startswith("-") else job.model
    words = ["edgeproof", "convert", model]
    for flag, value in flags:
        if value is not None:
            words += [f"--{flag}", _text(value)]
    return redact(shlex.join(words))


def nearest_built_in(recipe: Recipe) -> Recipe:
    """The built-in recipe that it is named after, or else the one that needs the fewest changes."""
    alike = [
        Recipe.model_validate(name)
        for name, keys in built_in().items()
        if (keys["format"], keys["bits"]) == (recipe.format, recipe.bits)
    ]
    return min(alike, key=lambda base: (base.name != recipe.name, len(own_keys(recipe, base))))


def own_keys(recipe: Recipe, base: Recipe) -> dict[str, Any]:
    """The keys that differ from the base's, but for its description and gates."""
    return {
        key: value
        for key, value in recipe
        if key not in ("description", "gates") and value != getattr(base, key)
    }


def _recipe_flags(recipe: Recipe, changes: dict[str, Any]) -> Flags:
    base = nearest_built_in(recipe)
    keys = own_keys(recipe, base) | changes
    if "base" in keys:
        base = Recipe.model_validate(keys.pop("base"))
    flags: Flags = [("recipe", None if base.name == DEFAULT_RECIPE else base.name)]
    for key, value in keys.items():
        if value == getattr(base, key, None):
            continue
        if key in RECIPE_OPTIONS:
            flags.append((key.replace("_", "-"), value or None))
        else:
            flags.append(("set", f"{key}={_text(value)}"))
    return flags


def _job_flags(job: Job) -> Flags:
    template_kwargs = json.dumps(job.chat_template_kwargs, ensure_ascii=False)
    return [
        ("base", job.base),
        ("name", job.name if job.origin == named_origin(job.name) else None),
        ("context", job.context),
        ("task", job.task),
        ("scoring", job.scoring),
        *(("prompt-column", column) for column in job.columns.prompt),
        ("answer-column", job.columns.answer),
        ("evaluation", job.evaluation),
        *_gate_flags(job),
        ("attempts", None if job.attempts == DEFAULT_ATTEMPTS else job.attempts),
        ("chat-template-kwargs", template_kwargs if job.chat_template_kwargs else None),
        ("device", None if job.device == "auto" else job.device),
        *_target_flags(job),
    ]


def _gate_flags(job: Job) -> Flags:
    """The limits that the recipe's budget and `max_kl` do not give."""
    defaults = gates_of(job.recipe.but(gates=Gates()))
    return [
        ("gate", f"{key}={_text(value)}")
        for key, value in job.gates
        if value not in (None, getattr(defaults, key))
    ]


def _target_flags(job: Job) -> Flags:
    """No option carries a licence or a target's guards, so a job with those gets no target."""
    guards = [(each.max_regression, each.max_task_regression) for each in job.targets]
    if job.license or any(guard != (None, None) for guard in guards):
        return []
    return [("to", target.to) for target in job.targets]


def _text(value: object) -> str:
    """A value as it is typed. A path below the working directory is relative to it."""
    if isinstance(value, Function):
        return f"{_text(value.path)}:{value.name}"
    if isinstance(value, Path) and value.is_relative_to(Path.cwd()):
        relative = os.path.relpath(value)
        return f"./{relative}" if relative.startswith("~") else relative
    if isinstance(value, tuple | list):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
