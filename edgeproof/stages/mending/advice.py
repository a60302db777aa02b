"""What to do about a file that failed: whose limit it met, and a command for its format."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from edgeproof.checks.verdict import is_closeness
from edgeproof.config.command import command_of, nearest_built_in, own_keys
from edgeproof.config.pipeline import DEFAULT_ATTEMPTS, DEFAULT_RECIPE, LEAST_CONTEXT, Job, gates_of
from edgeproof.config.recipe import LitertlmRecipe, Recipe, built_in
from edgeproof.formats import FORMATS
from edgeproof.formats.programs import program_of, unexcused
from edgeproof.formats.remedies import MOST_BITS
from edgeproof.outcome import NOT_PUBLISHED, Advice, Outcome
from edgeproof.records.manifest import DIRECT, FALLBACK, Check, Manifest
from edgeproof.stages.mending.choice import allowed_share, can_be_mended, failures, next_remedy
from edgeproof.stages.programs import needed

GROWTH = 1.2
"""What a larger `max_size` is, over one that was too small."""
MORE_RANGE = {"onnx": "onnx-q4", "gguf": "gguf-f16"}
"""By format, the recipe that keeps in fp32 whatever would overflow."""
ALL_AT_8_BITS = 9
"""As `bits_per_weight`, which counts the scales too."""
MORE_BITS = {"awq-gemm": "awq"}
"""The recipe to go on to, where the format has no wider one."""


@dataclass(frozen=True)
class Failure:
    job: Job
    """As the user gave it."""
    manifest: Manifest
    check: Check
    """The one that the advice is about."""
    can_trim: bool


def advised(outcome: Outcome, job: Job, can_trim: bool = True) -> Outcome:
    """The outcome, with advice if it failed. `job` is as the user gave it.

    `can_trim` says whether the model's tokenizer allows a smaller vocabulary.
    """
    failure = _failure(outcome, job, can_trim)
    if not failure:
        return outcome
    if outcome.passes_task_budget:
        step = Advice(
            text="It has kept its task, and would pass if it were judged on that alone.",
            command=command_of(job, budget="task"),
        )
    else:
        step = next(filter(None, (find(failure) for find in STEPS)))
    sentences = (_whose_limit(failure), _tried(failure.manifest), NOT_PUBLISHED, step.text)
    return outcome.but(advice=step.but(text=" ".join(filter(None, sentences))))


def advised_on_file(outcome: Outcome) -> Outcome:
    """The same for a file that was only verified, which no setting of ours can change."""
    failure = _failure(outcome, outcome.job, can_trim=False)
    if not failure:
        return outcome
    job = outcome.job
    if failure.check.status == "not run":
        install = _program(failure)
        assert install
        return outcome.but(advice=install.but(command=None))
    text = f"{_whose_limit(failure)} Convert its original, which mends what a setting can."
    command = _on(job, nearest_built_in(job.recipe).name)
    return outcome.but(advice=Advice(text=text.strip(), command=command))


def _failure(outcome: Outcome, job: Job, can_trim: bool) -> Failure | None:
    """A fault of structure comes first, since it may be why the file is far from the original."""
    manifest = outcome.manifest
    if not manifest or manifest.status == "passed":
        return None
    checks = [*failures(manifest.checks), *unexcused(manifest.checks, needed(job))]
    return Failure(job, manifest, min(checks, key=is_closeness), can_trim and not manifest.encoding)


def _whose_limit(failure: Failure) -> str:
    key = failure.check.key
    if not key:
        return "That limit is your own." if failure.check.name == "size" else ""
    default = getattr(failure.job.recipe.default_gates, key)
    if failure.manifest.gates[key] == default:
        return f"That limit is the default of the {failure.job.recipe.budget} budget."
    if default is None:
        return "That limit is your own."
    return f"That limit is your own: the default is {default:g}."


def _tried(manifest: Manifest) -> str:
    count = len(manifest.attempts) - 1
    if count < 1:
        return ""
    return f"{count} more {'attempt' if count == 1 else 'attempts'} did not mend it."


def _program(failure: Failure) -> Advice | None:
    if failure.check.status != "not run":
        return None
    job = failure.job
    name = program_of(failure.check)
    program = next((each for each in needed(job) if each.name == name), None)
    if not program:
        return Advice(
            text="Install what the check lacks, and run it again.", command=command_of(job)
        )
    text = f"Install {program.title} with `{program.install}`, and run it again."
    return Advice(text=text, command=command_of(job))


def _unapplied(failure: Failure) -> Advice | None:
    """A limit that judged nothing, or that the original itself does not reach."""
    check = failure.check
    original = failure.manifest.metrics.get("task_score_original")
    if check.key == "min_task_score" and original is not None and original < (check.limit or 0):
        text = f"The original scores only {original:.1%}. Train it further, or drop the limit."
    elif check.key and check.limit is None:
        text = "Go without it, since this model or these rows cannot be held to it."
    else:
        return None
    job = failure.job
    default = {check.key: getattr(job.recipe.default_gates, check.key)}
    return Advice(text=text, command=command_of(job.but(gates=job.gates.but(**default))))


def _size(failure: Failure) -> Advice | None:
    if failure.check.name != "size":
        return None
    metrics = failure.manifest.metrics
    size = math.ceil((metrics.get("download_mb") or metrics["size_mb"] or 0) * 1.01)
    return Advice(text="Allow a little more.", command=command_of(failure.job, max_size=size))


def _vocabulary(failure: Failure) -> Advice | None:
    if failure.check.gate != "vocabulary":
        return None
    job = failure.job
    metrics = failure.manifest.metrics
    doubled = 2 * int(metrics.get("vocabulary") or 0)
    if failure.check.key and doubled < (metrics.get("vocabulary_original") or 0):
        text = "Keep more tokens."
        if not job.recipe.calibration:
            text += " With --calibration, they are chosen for your own text."
        return Advice(text=text, command=command_of(job, vocabulary=doubled))
    command = command_of(job, vocabulary=None, languages=(), max_size=None)
    return Advice(text="Keep every token.", command=command)


def _range(failure: Failure) -> Advice | None:
    recipe = failure.job.recipe
    is_range = failure.check.key == "min_fp16_headroom"
    on_gpu = is_range or program_of(failure.check) == "gpu"
    if isinstance(recipe, LitertlmRecipe) and on_gpu and recipe.quantized:
        command = command_of(failure.job, fp32_activations=True)
        advice = Advice(text="Ask a GPU for fp32.", command=command)
        return None if recipe.fp32_activations else advice
    if not is_range:
        return None
    name = MORE_RANGE.get(recipe.format)
    if not name or name == nearest_built_in(recipe).name:
        return None
    return Advice(text=f"Use {name}, which has more range.", command=_on(failure.job, name))


def _buffers(failure: Failure) -> Advice | None:
    check = failure.check
    if check.key != "max_buffer_mib" or not check.value or not check.limit:
        return None
    fitting = failure.manifest.context * check.limit / check.value
    context = 2 ** math.floor(math.log2(fitting))
    if context < LEAST_CONTEXT:
        return None
    return Advice(
        text="Use a shorter context.", command=command_of(failure.job.but(context=context))
    )


def _distance(failure: Failure) -> Advice | None:
    """More attempts, then more room, then more bits."""
    job = failure.job
    recipe = job.recipe
    manifest = failure.manifest
    if not recipe.quantized or not is_closeness(failure.check):
        return None
    share = min(map(allowed_share, failures(manifest.checks)))
    untried = can_be_mended(manifest) and not manifest.attempts and not job.attempts
    planned = recipe.but(calibration_tokens=manifest.recipe.get("calibration_tokens"))
    if untried and next_remedy(planned, manifest, share, []):
        command = command_of(job.but(attempts=DEFAULT_ATTEMPTS))
        return Advice(text="Let it try the remedies that its format has.", command=command)
    if recipe.max_size:
        if not recipe.vocabulary and failure.can_trim:
            text = "Let it keep fewer tokens, and spend their bytes on bits."
            return Advice(text=text, command=command_of(job, vocabulary="auto"))
        if job.task and not recipe.calibration:
            text = "Give your training rows as --calibration, or allow a larger file."
        else:
            text = "Allow a larger file."
        return Advice(
            text=text, command=command_of(job, max_size=math.ceil(GROWTH * recipe.max_size))
        )
    if recipe.bits_per_weight:
        return Advice(text="Allow more bits.", command=command_of(job, bits_per_weight=None))
    wider = _wider(recipe)
    if not wider:
        return _all_at_8_bits(failure)
    if failure.check.key in manifest.changed_limits and recipe.bits == 4 and share < 0.05:
        wider = _wider(Recipe.model_validate(wider)) or wider  # 8 bits would not reach it either.
    return Advice(text=f"Use {wider}, which has more bits.", command=_on(job, wider))


def _all_at_8_bits(failure: Failure) -> Advice:
    """For a format that has no wider recipe."""
    if (failure.manifest.metrics.get("bits_per_weight") or 0) >= MOST_BITS:
        text = "This format holds no more bits. vLLM and transformers can serve the original."
        return Advice(text=text)
    command = command_of(failure.job, bits_per_weight=ALL_AT_8_BITS)
    return Advice(text="Give every layer 8 bits.", command=command)


def _structure(failure: Failure) -> Advice:
    """A fault that no number of bits mends."""
    job = failure.job
    recipe = job.recipe
    if failure.check.name == "runs":
        text = "Make the file again, in case its disk or its memory failed."
        return Advice(text=text, command=f"{command_of(job)} --force")
    may_fall_back = FORMATS[recipe.format].has_fallback and recipe.route == "auto"
    may_fall_back &= not failure.manifest.encoding
    is_arithmetic = failure.check.gate != "runtime" and not getattr(recipe, "ring_cache", False)
    if may_fall_back and is_arithmetic and failure.manifest.route == DIRECT:
        text = "More bits would not mend that. The fallback route writes the file in another way."
        return Advice(text=text, command=command_of(job, route=FALLBACK))
    other = "gguf-q8" if recipe.format == "executorch" else DEFAULT_RECIPE
    if failure.manifest.encoding and recipe.format != "onnx":  # That serves every kind.
        other = "onnx-q8"
    text = (
        "No setting mends that in this format. Correct the checkpoint if the reason names one of "
        "its files, or else use another runtime."
    )
    return Advice(text=text, command=_on(job, other))


def _wider(recipe: Recipe) -> str | None:
    """The built-in recipe of its format with the next most bits."""
    wider = {
        name: keys["bits"]
        for name, keys in built_in().items()
        if keys["format"] == recipe.format and keys["bits"] > recipe.bits
    }
    return min(wider, key=wider.__getitem__, default=MORE_BITS.get(recipe.format))


def _on(job: Job, name: str) -> str:
    """The command for another built-in recipe, with the user's own text, tokens and limits."""
    base = Recipe.model_validate(name)
    own = own_keys(job.recipe, nearest_built_in(job.recipe))
    recipe = base.but(**{key: own[key] for key in ("vocabulary", "languages") if key in own})
    if recipe.reads_text:
        recipe = recipe.but(calibration=job.recipe.calibration)
    if job.recipe.budget == "task":
        recipe = recipe.but(budget="task")
    defaults = job.recipe.default_gates
    limits = {key: value for key, value in job.gates if value != getattr(defaults, key)}
    return command_of(job.but(recipe=recipe, gates=gates_of(recipe).but(**limits)))


STEPS: tuple[Callable[[Failure], Advice | None], ...] = (
    _program,
    _unapplied,
    _size,
    _vocabulary,
    _range,
    _buffers,
    _distance,
    _structure,
)
