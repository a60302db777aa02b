"""Which remedy follows a failure, and which advice follows the last one, in every format."""

import pytest

from edgeproof.checks.task_budget import for_the_task_alone
from edgeproof.checks.verdict import explain, judge
from edgeproof.config import document
from edgeproof.config.gates import BUDGETS
from edgeproof.config.pipeline import Pipeline, gates_of
from edgeproof.config.recipe import Recipe, built_in
from edgeproof.outcome import Outcome
from edgeproof.records.evidence import Evidence, Measurement
from edgeproof.records.manifest import Check
from edgeproof.stages.mending.advice import advised, advised_on_file
from edgeproof.stages.mending.choice import can_be_mended, changed, next_remedy
from tests.artifacts import manifest

QUANTIZED = [name for name, keys in built_in().items() if keys["bits"] < 16]


def failed(gate, name, key=None, value=None, limit=None):
    return Check(gate=gate, name=name, status="failed", key=key, value=value, limit=limit)


FAILURES = {
    "kl": failed("parity", "mean KL", "max_kl", 0.3, 0.2),
    "drop": failed("task", "drop in task score", "max_task_drop", 0.05, 0.03),
    "late": failed("long-context", "KL late", "max_late_ratio", 9, 2),
    "range": failed("runtime", "fp16 headroom", "min_fp16_headroom", 2, 4),
    "gpu": failed("runtime", "GPU: KL from the CPU", "max_runtime_kl", 0.3, 0.05),
    "buffer": failed("runtime", "largest buffer", "max_buffer_mib", 200, 128),
    "trimming": failed("vocabulary", "loss", "max_vocabulary_loss", 0.2, 0.1),
    "tokenizer": failed("runtime", "the tokenizer's ids"),
    "crash": failed("parity", "runs"),
}


def job_of(recipe, **keys):
    (job,) = document.validate(Pipeline, {"models": "org/model", "recipes": recipe} | keys).jobs()
    return job


def outcome_of(job, *checks, **metrics):
    gates = job.gates.model_dump(mode="json")
    made = manifest(job.recipe.name, passed=False, checks=checks, gates=gates, route="direct")
    return Outcome(job=job, manifest=made.but(metrics=made.metrics | metrics))


@pytest.mark.parametrize("name", QUANTIZED)
def test_remedies_keep_the_format_the_name_and_every_limit(name):
    given = Recipe.model_validate(name)
    recipe = given.but(calibration_tokens=8192) if given.calibrated else given
    tried = []
    while remedy := next_remedy(recipe, manifest(name), 0.9, tried):
        tried.append(remedy.changes)
        recipe = changed(recipe, remedy.changes)
        assert (recipe.name, recipe.format, recipe.bits) == (name, given.format, given.bits)
        assert gates_of(recipe) == gates_of(given)
    assert 1 <= len(tried) < 8


@pytest.mark.parametrize(
    ("keys", "share", "expected"),
    [
        ({"base": "xnnpack-8da8w"}, 0.5, "rotation"),
        ({"base": "gguf-q8"}, 0.5, "calibrated weights, more calibration, a wider head"),
        ({"base": "gguf-q8", "max_size": 137}, 0.5, "calibrated weights, more calibration"),
        ({"base": "onnx-q4"}, 0.5, "more bits where the error is"),
        ({"base": "onnx-q4", "max_size": 68}, 0.9, "more calibration"),
        ({"base": "onnx-q4", "bits_per_weight": 4.5}, 0.9, "more calibration"),
        ({"base": "awq", "calibration": "a.txt"}, 0.9, "the model's own samples beside your text"),
        (
            {"base": "awq", "calibration": "a", "budget": "task"},
            0.9,
            "more bits where the error is",
        ),
        ({"base": "awq-gemm"}, 0.5, None),
        ({"base": "onnx-q4"}, 0.001, None),
    ],
)
def test_the_remedy_fits_the_format_the_room_and_the_distance(keys, share, expected):
    recipe = Recipe.model_validate(keys["base"]).but(**{k: keys[k] for k in keys if k != "base"})
    if recipe.calibrated:
        recipe = recipe.but(calibration_tokens=8192)
    remedy = next_remedy(recipe, manifest(keys["base"]), share, [])
    assert (remedy and remedy.what) == expected


@pytest.mark.parametrize(("before", "after"), [(8192, 16_384), (65_536, 65_536)])
def test_the_models_samples_are_added_to_the_users_rows_up_to_the_most(before, after):
    recipe = Recipe.model_validate({"base": "awq", "calibration": "a.txt"})
    recipe = recipe.but(calibration_tokens=before)
    wider = changed(recipe, next_remedy(recipe, manifest("awq"), 0.9, []).changes)
    assert (wider.own_samples, wider.calibration_tokens) == (True, after)


def test_only_distance_is_mended():
    def mendable(*checks, **metrics):
        return can_be_mended(outcome_of(job_of("awq"), *checks, **metrics).manifest)

    assert mendable(FAILURES["kl"], FAILURES["drop"])
    assert not mendable(FAILURES["kl"], FAILURES["late"])
    assert not mendable(FAILURES["kl"].but(value=None))
    score = failed("task", "task score", "min_task_score", 0.7, 0.8)
    assert mendable(score, task_score_original=0.85)
    assert not mendable(score, task_score_original=0.75)


@pytest.mark.parametrize("name", built_in())
def test_every_failure_has_a_command_that_runs_another_job(name, pasted):
    job = job_of({"base": name, "vocabulary": 1000}, targets="out", gates={"min_top1": 0.999})
    for kind, check in FAILURES.items():
        outcome = outcome_of(job, check, vocabulary=1000, vocabulary_original=50_000)
        advice = advised(outcome, job).advice
        assert "Nothing was published." in advice.text
        after = pasted(advice.command)
        assert (after.gates.min_top1, after.targets) == (0.999, job.targets)
        assert after != job or advice.command.endswith("--force"), kind
        assert pasted(advised_on_file(outcome).advice.command).recipe.format == job.recipe.format


@pytest.mark.parametrize(
    ("recipe", "kind", "ending"),
    [
        ("gguf-q4", "kl", "--recipe gguf-q8"),
        ("onnx-q8", "drop", "--recipe onnx-fp32"),
        ("awq-gemm", "kl", "--recipe awq"),
        ({"base": "awq", "max_size": 80}, "kl", "--max-size 80 --vocabulary auto"),
        ({"base": "awq", "max_size": 80, "vocabulary": "auto"}, "kl", "96 --vocabulary auto"),
        ({"base": "awq", "bits_per_weight": 4.5}, "kl", "--recipe awq"),
        ("awq", "kl", "--recipe awq --set bits_per_weight=9"),
        ("gguf-q4", "range", "--recipe gguf-f16"),
        ("onnx-q4f16", "range", "--recipe onnx-q4"),
        ("litertlm-q4", "range", "--recipe litertlm-q4 --set fp32_activations=true"),
        ("litertlm-q8", "gpu", "--recipe litertlm-q8 --set fp32_activations=true"),
        ("onnx-q4", "buffer", "--recipe onnx-q4 --context 1024"),
        ("pt2", "late", "--recipe pt2 --set route=second"),
    ],
)
def test_the_advice_suits_the_format(recipe, kind, ending):
    job = job_of(recipe)
    assert advised(outcome_of(job, FAILURES[kind]), job).advice.command.endswith(ending)


@pytest.mark.parametrize("keys", [{}, {"max_size": 68}])
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_job_with_no_attempts_is_advised_by_what_planning_filled_in(name, keys, pasted):
    job = job_of({"base": name} | keys, attempts=0)
    outcome = outcome_of(job, FAILURES["kl"].but(value=0.21))
    tokens = job.recipe.calibration_tokens or (8192 if job.recipe.calibrated else None)
    made = outcome.manifest.but(recipe=outcome.manifest.recipe | {"calibration_tokens": tokens})
    assert pasted(advised(outcome.but(manifest=made), job).advice.command).attempts == 3


def test_a_limit_above_the_originals_score_is_the_users_own(pasted):
    job = job_of("awq", task="rows.csv", gates={"min_task_score": 0.8})
    score = failed("task", "task score", "min_task_score", 0.7, 0.8)
    advice = advised(outcome_of(job, score, task_score_original=0.75), job).advice
    assert advice.text.startswith("That limit is your own. Nothing was published. The original")
    assert pasted(advice.command).gates.min_task_score is None


def test_an_error_says_that_nothing_was_published():
    outcome = Outcome(job=job_of("awq", targets="out"), error="The disk is full.")
    assert outcome.result().advice.text == "Nothing was published."


def test_one_crash_is_told_once():
    checks = [FAILURES["crash"].but(gate=gate, detail="bad") for gate in ("parity", "runtime")]
    assert explain(checks) == "parity: runs: bad, which fails runtime too"


@pytest.mark.parametrize(("past_window", "status"), [(0.5, "passed"), (0.9, "failed")])
def test_the_task_budget_still_fails_a_fault_of_structure(past_window, status):
    """The probes' KL of 0.3 is over the limit, and says how far off the file is anyway."""
    kl = {"limit": "max_kl"}
    measurements = (
        Measurement(gate="parity", name="mean KL", value=0.3, **kl),
        Measurement(gate="long-context", name="KL after the window", value=past_window, **kl),
        Measurement(gate="generation", name="stopping", value=0.4, limit="min_stop_ratio"),
        Measurement(gate="parity", name="top-1", value=None, limit="min_top1"),
    )
    evidence = Evidence(measurements=measurements, metrics={"kl_prose": 0.3})
    gates = BUDGETS["4bit"]
    found = [judge(each, gates).status for each in for_the_task_alone(evidence, gates).measurements]
    assert found == ["not applicable", status, "failed", "failed"]
