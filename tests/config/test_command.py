"""A job's command, pasted into a shell, gives that job again."""

import pytest

from edgeproof.config import document
from edgeproof.config.command import command_of
from edgeproof.config.gates import Gates
from edgeproof.config.options import pipeline_of
from edgeproof.config.pipeline import Pipeline
from edgeproof.config.recipe import built_in
from edgeproof.errors import InputError

EVERYTHING = {
    "models": {"model": "my model's; $(dir)", "name": "bot", "base": "org/base@v1"},
    "recipes": {
        "base": "xnnpack-8da4w",
        "name": "123",
        "budget": "task",
        "max_size": 64.5,
        "vocabulary": "auto",
        "languages": "fr, en",
        "calibration": "train rows.jsonl",
        "methods": ["gptq", "search"],
        "seed": 2,
        "ring_cache": True,
        "group_size": "row",
        "gates": {"min_top1": 0.5},
    },
    "context": 512,
    "attempts": 0,
    "task": "test.csv",
    "scoring": "my score.py:f",
    "prompt_column": ["Title", "Body"],
    "answer_column": "none",
    "evaluation": "/elsewhere/own.txt",
    "gates": {"max_kl": 1e-5, "identical_greedy": True, "waive": "node, browser"},
    "targets": ["s3://bucket/{model}", "out"],
    "chat_template_kwargs": {"enable_thinking": False, "name": "Zoë's"},
    "device": "cpu",
}
RECIPES = [
    *built_in(),
    {"base": "xnnpack-8da8w", "methods": []},
    {"base": "gguf-q8", "head_bits": 16},
    {"base": "onnx-q4", "max_kl": 0.1, "half": True},
    {"name": "own", "format": "executorch", "bits": 8, "budget": "4bit", "methods": "gptq"},
]


def plain(job):
    """A recipe's gates are among the job's, and its description changes nothing."""
    return job.but(recipe=job.recipe.but(gates=Gates(), description="")).model_dump()


def job_of(keys):
    (job,) = document.validate(Pipeline, {"models": "org/model"} | keys).jobs()
    return job


@pytest.mark.parametrize("keys", [EVERYTHING, *({"recipes": each} for each in RECIPES)])
def test_a_command_gives_its_job(pasted, keys):
    job = job_of(keys)
    assert plain(pasted(command_of(job))) == plain(job)


def test_it_names_only_what_differs_and_takes_changes(pasted):
    assert command_of(job_of({})) == "edgeproof convert org/model"
    job = job_of({"recipes": {"base": "gguf-q8", "vocabulary": 300}, "gates": "min_top1=0.5"})
    command = command_of(job, base="gguf-q4", vocabulary=None, max_size=80.0, head_bits=16)
    assert command == (
        "edgeproof convert org/model --recipe gguf-q4 --max-size 80 --set head_bits=16 "
        "--gate min_top1=0.5"
    )
    assert pasted(command).gates.max_kl == 0.2


def test_it_holds_no_secret_and_no_target_without_its_guard():
    assert "hunter2" not in command_of(job_of({"targets": "s3://me:hunter2@bucket/x"}))
    assert "--to" not in command_of(job_of({"targets": {"to": "out", "max_regression": 0}}))


def test_a_key_goes_to_the_recipes_that_take_it():
    settings = ["Head-Bits = 16", "methods=awq, GPTQ", "seed=3"]
    recipes = pipeline_of("org/model", ["pt2", "gguf-q8"], settings=settings, budget="4bit").recipes
    assert [(each.budget, each.methods, each.seed) for each in recipes] == [
        ("4bit", (), 0),
        ("4bit", ("awq", "gptq"), 3),
    ]
    assert recipes[1].head_bits == 16


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ("head_bits", "give KEY=VALUE"),
        ("seed=[", "give KEY=VALUE"),
        ("head_bit=8", "Did you mean head_bits"),
        ("half=true", "only onnx recipes"),
        ("vocabulary=many", "or auto, not many"),
    ],
)
def test_a_bad_setting_is_refused(setting, fault):
    with pytest.raises(InputError, match=fault):
        pipeline_of("org/model", settings=setting)
