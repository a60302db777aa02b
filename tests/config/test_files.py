"""Pipeline and recipe files as users save them."""

from importlib.resources import files

import pytest

from edgeproof.config import document
from edgeproof.config.gates import Gates
from edgeproof.config.pipeline import Job, Pipeline, Ray
from edgeproof.config.recipe import RECIPES, Recipe, built_in
from edgeproof.config.target import Target
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.publish.places import place_of

CLEAN = "models: [me/a]\nrecipes: [xnnpack-8da4w]\ntargets: [out]\n"


def jobs(folder, text, **options):
    (folder / "pipeline.yaml").write_text(text, **options)
    return document.read(folder / "pipeline.yaml", Pipeline).jobs()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {"encoding": "utf-8-sig", "newline": "\r\n"}),
        (CLEAN, {"encoding": "utf-16"}),
        ("\n\n" + CLEAN.replace("\n", "  \n\n"), {}),
        (CLEAN.replace("xnnpack-8da4w", "XNNPACK-8DA4W"), {}),
        (CLEAN.replace("[", "").replace("]", ""), {}),
        (CLEAN + "gates:\ncontext:\nschedule: ''\n", {}),
        (f"---\n{CLEAN}---\n# The end.\n", {}),
        (CLEAN.replace("[out]", '" out\\n"').replace("[me/a]", '"me/a "'), {}),
        (CLEAN.replace("[xnnpack-8da4w]", "\n  base: xnnpack-8da4w\n  methods:\n  name:"), {}),
    ],
)
def test_reads_as_the_clean_file_does(tmp_path, text, options):
    assert jobs(tmp_path, text, **options) == jobs(tmp_path, CLEAN)


def test_overrides_and_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in ("tuned", "recipes"):
        (tmp_path / folder).mkdir()
    (tmp_path / "recipes/Small.yaml").write_text("base: awq\nmax_kl: 0.1\ncalibration: rows.txt\n")
    first, second = jobs(
        tmp_path,
        "context: 512\ngates: {min_top1: 0.9}\ntargets: ~/out\nmodels:\n- me/a@v1\n"
        "- {model: tuned, recipes: recipes/Small.yaml, context: 256,\n"
        "   targets: [], gates: {min_top1: 0.8}}\n",
    )
    assert (first.name, first.recipe.name, first.context) == ("a", "xnnpack-8da8w", 512)
    assert (first.gates.max_kl, first.gates.min_top1) == (0.05, 0.9)
    assert first.targets[0].to == str(tmp_path / "home/out")
    assert (second.model, second.context, second.targets) == (str(tmp_path / "tuned"), 256, ())
    assert (second.gates.max_kl, second.gates.min_top1) == (0.1, 0.8)
    assert (second.recipe.name, second.recipe.calibration) == (
        "small",
        tmp_path / "recipes/rows.txt",
    )


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "contxt: 512\n", r"line 4: contxt: unknown key. Did you mean context\?"),
        (
            CLEAN + "gates:\n  min_top1: 0.9\n  max_k: 1\n",
            r"line 6: gates.max_k: .*Did you mean max_kl",
        ),
        (CLEAN + "models: [me/b]\n", 'line 4: found duplicate key "models"'),
        (
            "models: me/a\nrecipes:\n- pt2\n- xnpack-8da4w\n",
            r"line 4: recipes\[1\]: .*Did you mean xnnpack-8da4w",
        ),
        (
            "models: me/a\nrecipes: {base: awq, group_size: 48}\n",
            "line 2: .*group_size: .*multiple of 32",
        ),
        ("models: me/a\nrecipes: {base: pt2, max_kl: 1}\n", "max_kl: it is for 4-bit recipes"),
        (CLEAN + "context: 64\n", "line 4: context: .*128"),
        (CLEAN + "gates: {max_kl: .nan}\n", "gates.max_kl"),
        ("models: me/a\ntargets: 'out/{modle}'\n", "only {model} and {recipe}"),
        ("models: me/a\ntargets: gs://bucket\n", "gs:// is not a target"),
        ("models: me/a\ntargets: 'out/{model'\n", "brace has no partner"),
        ("models: me/a\ntargets: s3:/bucket\n", "line 2: .*lacks its ://"),
        ("models: me/a\ntargets: HF:me/repo\n", "lacks its ://"),
        ("models: me/a\ntargets: s3//bucket\n", "lacks its ://"),
        ("models: me/a\ntargets: gs:/bucket\n", "lacks its ://"),
        ('models: me/a\ntargets: "a\\nb"\n', "line 2: .*control character"),
        ('models: "me/\\ea"\n', "line 1: .*control character"),
        ("models: ' '\n", "empty location"),
        ("models: ~no-such-user/x\n", "line 1: .*not on this machine"),
        ("models: {model: me/a, base: ~no-such-user/x}\n", "base: .*not on this machine"),
        ("models: me/a\ntargets: ~no-such-user/x\n", "line 2: .*not on this machine"),
        ("models: me/a\nrecipes: ~no-such-user/x.yaml\n", "line 2: .*not on this machine"),
        (CLEAN + "evaluation: ~no-such-user/x\n", "line 4: .*not on this machine"),
        (CLEAN + "gates: {max_kl: true}\n", "line 4: gates.max_kl: .*number, not true"),
        (CLEAN + "parallel: &on true\n", "line 4: parallel: .*number, not true"),
        ("models: me/a\nrecipes: {base: awq, methds: }\n", "Did you mean methods"),
        (CLEAN + "schedule: 0 25 * * *\n", "line 4: schedule: .*not a cron expression"),
        ("models: {model: me/a, name: 客服}\n", "name: use up to 64 ASCII letters"),
        (CLEAN + "license: Apache 2.0\n", "line 4: license: give the Hub's id"),
        (CLEAN.replace(": ", ":\xa0", 1), "no-break space"),
        (CLEAN + "schedule: nightly\n", "not a cron expression"),
        (CLEAN + "schedule: R 3 * * *\n", "not a cron expression"),
        (f"{CLEAN}---\n{CLEAN}", "several documents"),
        ("models: [me/a\n", "not valid YAML"),
        ("models: !!python/object/apply:os.getcwd []\n", "line 1: .*tag"),
        ("", "is empty"),
        ("recipes: pt2\n", "models: Field required"),
        ("#" * 300_000, "larger than the limit"),
        ("models: " + "[" * 5000, "nested deeper"),
        (BOMB, "aliases expanded"),
        ("models: &a [*a]\n", "aliases expanded"),
        (
            f"models: {[f'me/m{n}' for n in range(251)]}\nrecipes: [pt2, awq]\n",
            "502 jobs are over the limit",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_refused_with_the_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        jobs(tmp_path, text)


def test_a_recipe_file_that_names_itself(tmp_path):
    (tmp_path / "loop.yaml").write_text("base: loop.yaml\n")
    with pytest.raises(InputError, match=r"no recipe is called loop\.yaml"):
        jobs(tmp_path, "models: me/a\nrecipes: loop.yaml\n")


def test_every_shipped_file_is_valid():
    assert [Recipe.model_validate(name).name for name in built_in()] == list(built_in())
    examples = [
        path for path in files("edgeproof.configs").iterdir() if path.name.endswith(".yaml")
    ]
    assert len(examples) == 7
    assert all(document.read(path, Pipeline).jobs() for path in examples)


@pytest.mark.parametrize(
    ("kind", "rest"),
    [
        (Pipeline, {"models": "me/a"}),
        (Recipe, {"base": "xnnpack-8da4w"}),
        (Gates, {}),
        (Target, {"to": "out"}),
        (Ray, {"address": "auto", "exchange": "s3://bucket"}),
    ],
)
def test_no_numeric_key_takes_a_switch(kind, rest):
    schema = kind.model_json_schema()["properties"]
    types = {key: {t.get("type") for t in s.get("anyOf", [s])} for key, s in schema.items()}
    numeric = [key for key in types if types[key] & {"number", "integer"}]
    assert numeric
    for key in numeric:
        with pytest.raises(InputError, match=f"{key}: this takes a number, not false"):
            document.validate(kind, rest | {key: False})


@pytest.mark.parametrize("schedule", ["0 3 * * *", "@daily", "*/5 1-4 * MAR THU,fri"])
def test_schedules_that_prefect_takes(schedule):
    assert Pipeline(models="me/a", schedule=schedule).schedule == schedule


@pytest.mark.parametrize("name", ["{draft}", "a{b", "{{x}}", "{model}"])
def test_braces_in_the_working_directory_are_part_of_its_name(tmp_path, monkeypatch, name):
    (here := tmp_path / name).mkdir()
    monkeypatch.chdir(here)
    target, recipe = Target(to="out/{model}"), Recipe.model_validate("pt2").model_dump()
    assert place_of(target, "tiny", recipe) == str(here / "out/tiny/pt2")
    assert Target(**target.model_dump()) == target == Target(to=f"{here}/out/{{model}}")


def test_a_base_is_located_like_a_model_and_a_licence_is_inherited(tmp_path):
    (tmp_path / "full").mkdir()
    text = "license: MIT\nmodels:\n- {model: me/a, base: full}\n"
    first, second = jobs(tmp_path, text + "- {model: me/b, base: me/c@v1, license: other}\n")
    assert (first.base, first.license) == (str(tmp_path / "full"), "mit")
    assert (second.base, second.license) == ("me/c@v1", "other")


def test_a_job_with_paths_crosses_to_a_stage_as_json(tmp_path):
    text = "models: me/a\nrecipes: {base: awq, calibration: rows.txt}\nevaluation: held.txt\n"
    (job,) = jobs(tmp_path, text + "targets: out/{model}\n")
    assert job.recipe.calibration == tmp_path / "rows.txt"
    assert Job.model_validate_json(job.model_dump_json()) == job


def test_a_recipe_that_changes_its_bases_format_inherits_no_rotation():
    keys = {"base": "xnnpack-8da4w", "format": "ONNX"}
    assert Recipe.model_validate(keys).methods == ("search", "awq", "gptq")
    assert "rotate" in Recipe.model_validate(keys | {"format": "ExecuTorch"}).methods


def test_every_format_has_a_recipe_with_only_its_own_keys():
    assert RECIPES.keys() == FORMATS.keys()
    own = {name: Recipe.model_validate(name).model_dump().keys() for name in built_in()}
    assert own["gguf-q4"] - own["awq"] == {"head_bits", "mixture"}
    assert own["onnx-q4"] - own["awq"] == {"half"}


@pytest.mark.parametrize("name", built_in())
def test_a_pipelines_recipes_survive_being_stored(name):
    pipeline = Pipeline.model_validate({"models": "a/b", "recipes": name})
    (job,) = pipeline.jobs()
    assert Job.model_validate_json(job.model_dump_json()) == job
    deployed = pipeline.model_dump(mode="json", exclude_defaults=True)
    assert Pipeline.model_validate(deployed).jobs() == [job]


@pytest.mark.parametrize(
    ("base", "key", "value", "why"),
    [
        ("gguf-q4", "prefill_chunk", 64, "only executorch recipes have this key"),
        ("gguf-q4", "half", False, "only onnx recipes"),
        ("onnx-q4", "ring_cache", True, "only executorch and pt2 recipes"),
        ("awq", "head_bits", 8, "only executorch and gguf recipes"),
        ("gguf-q4", "group_size", 32, "block types fix it"),
        ("gguf-f16", "head_bits", 16, "does not quantise"),
        ("gguf-q8", "bits_per_weight", 6, "for 4-bit recipes"),
        ("gguf-q8", "calibration_tokens", 512, "not calibrated"),
        ("onnx-q8", "seed", 1, "not calibrated"),
        ("onnx-q8", "half", True, "for 4-bit recipes"),
        ("xnnpack-fp32", "cache_bits", 8, "for quantised recipes"),
        ("xnnpack-8da8w", "head_bits", 4, "for 4-bit recipes"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(base, key, value, why):
    with pytest.raises(InputError, match=f"{key}: .*{why}"):
        document.validate(Recipe, {"base": base, key: value})


def test_a_bases_key_that_no_longer_applies_is_not_held_against_the_user():
    plain = Recipe.model_validate({"base": "xnnpack-8da8w", "methods": []})
    assert not plain.calibrated
    assert plain.calibration_tokens is None
