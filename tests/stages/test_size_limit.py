"""`max_size` holds the download, and a limit that cannot be met names the command that meets it."""

import re
import shlex

import pytest

import edgeproof
from edgeproof import api, cli, formats
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.records.manifest import Quantization
from edgeproof.stages import limits
from edgeproof.stages.download import size_evidence
from edgeproof.stages.execute import run_stage
from edgeproof.stages.footprint import file_mb
from edgeproof.stages.plan import preflight
from edgeproof.workspace import files_in
from tests.jobs import largest_kl, lowered, planned, random_tokens
from tests.models import save, tiny_model

pytestmark = pytest.mark.in_process
QUICK = {"calibration_tokens": 512}
EIGHT_BITS = ("xnnpack-8da8w", "onnx-q8", "gguf-q8")


class Started(Exception):
    pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights outweigh its graph."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32}
    return save(tiny_model("llama", **sizes), tmp_path_factory.mktemp("models") / "wide")


@pytest.fixture
def job_in(monkeypatch):
    """The job of the command that a refusal ends with."""

    def stop(pipeline, *more):
        raise Started(pipeline)

    def job(refusal):
        with pytest.raises(Started) as caught:
            cli.app(shlex.split(re.search(r": edgeproof (convert .*)", str(refusal))[1]))
        return caught.value.args[0].jobs()[0]

    monkeypatch.setattr(api, "Matrix", stop)
    return job


def up_to(last, plan, workspace):
    wanted = ("balance", "trim", "export", "accept", "calibrate", "quantize", "lower")
    stages = [stage for stage in plan.stages if stage in wanted[: wanted.index(last) + 1]]
    return {stage: run_stage(stage, plan, workspace).folder for stage in stages}


def download_mb(folder, base):
    return FORMATS[Recipe.model_validate(base).format].download_bytes(folder) / 1e6


@pytest.mark.parametrize("base", EIGHT_BITS)
def test_an_8_bit_recipe_narrows_layers_only_if_it_must(model, workspace, base):
    plain = lowered(model, base)
    size = download_mb(plain, base)
    ample = lowered(model, {"base": base, "max_size": 2 * size})
    assert workspace.digests(ample) == workspace.digests(plain)

    plan = planned(model, {"base": base, "max_size": 0.9 * size} | QUICK)
    folders = up_to("lower", plan, workspace)
    record = Quantization.read(folders["quantize"] / "quantization.json")
    assert 0.75 * size < download_mb(folders["lower"], base) <= 0.9 * size
    bits = {layer.bits for layer in record.layers}
    assert min(bits) < max(bits) == 8
    assert "have fewer than 8 bits" in record.note
    assert ("gptq" in plan.job.recipe.methods, plan.job.gates.max_kl) == (True, 0.05)


def test_an_8_bit_recipe_at_a_4_bit_size_is_warned_of(model):
    tight, loose = (planned(model, {"base": "onnx-q8", "max_size": size}) for size in (0.5, 0.7))
    assert tight.warnings[0].endswith("onnx-q4 is made for that size.")
    assert not loose.warnings


@pytest.mark.parametrize("base", EIGHT_BITS)
def test_the_size_check_counts_what_the_runtime_fetches(model, base):
    folder = lowered(model, base)
    recipe = Recipe.model_validate(base)
    metrics = size_evidence(recipe, folder).metrics
    everything = sum(path.stat().st_size for path in files_in(folder).values()) / 1e6
    assert metrics["download_mb"] == (metrics["size_mb"] if "gguf" in base else everything)

    (check,) = size_evidence(recipe.but(max_size=metrics["size_mb"]), folder).measurements
    assert check.status == ("passed" if "gguf" in base else "failed")
    (row,) = edgeproof.plan(model, base, context=128)
    beside = row.size_mb - file_mb(planned(model, base).checkpoint, recipe, "direct")
    assert beside == pytest.approx(metrics["download_mb"] - metrics["size_mb"], abs=0.005)


@pytest.mark.parametrize("base", ["xnnpack-8da4w", "onnx-q8", "gguf-q4", "awq"])
def test_a_size_is_refused_from_the_config_with_one_that_is_met(model, workspace, job_in, base):
    with pytest.raises(InputError, match=r"^max_size: 0\.1 MB cannot be met") as refusal:
        planned(model, {"base": base, "max_size": 0.1} | QUICK)
    job = job_in(refusal.value)
    assert (job.recipe.bits, job.recipe.format) == (4, Recipe.model_validate(base).format)
    (plan,) = preflight([job], workspace)
    folder = up_to("lower", plan, workspace)["lower"]
    assert 0.7 * job.recipe.max_size < download_mb(folder, base) <= job.recipe.max_size


def test_a_size_that_only_the_graph_is_over_is_refused_with_the_least(model, workspace, job_in):
    recipe = {"base": "xnnpack-8da4w"} | QUICK
    plan = planned(model, recipe | {"max_size": 9})
    sizes = limits.size_model(plan.checkpoint, plan.job.recipe, "direct", None)
    plan = planned(model, recipe | {"max_size": limits._surely_mb(sizes)})
    with pytest.raises(InputError, match="tokenizer and configs") as refusal:
        up_to("accept", plan, workspace)
    job = job_in(refusal.value)
    (plan,) = preflight([job], workspace)
    folder = up_to("lower", plan, workspace)["lower"]
    assert download_mb(folder, "xnnpack-8da4w") <= job.recipe.max_size


def test_where_the_table_is_what_does_not_fit_fewer_tokens_are_offered(tmp_path, job_in):
    source = save(tiny_model("llama", vocab_size=50_000), tmp_path)
    with pytest.raises(InputError, match="Keep fewer tokens") as refusal:
        edgeproof.plan(source, "xnnpack-8da4w", max_size=4.5)
    job = job_in(refusal.value)
    assert (job.recipe.vocabulary, job.recipe.max_size) == ("auto", 4.5)
    (row,) = edgeproof.plan(source, "xnnpack-8da4w", max_size=4.5, vocabulary="auto")
    assert (row.size_mb, row.to_run[:2]) == (4.5, ("balance", "trim"))


@pytest.mark.parametrize(("key", "limit"), [("bits_per_weight", 4.1), ("max_kl", 1e-7)])
def test_other_limits_name_their_command_too(model, workspace, job_in, key, limit):
    with pytest.raises(InputError, match=rf"^{key}: \S+ cannot be met") as refusal:
        up_to("quantize", planned(model, {"base": "onnx-q4", key: limit} | QUICK), workspace)
    job = job_in(refusal.value)
    (plan,) = preflight([job], workspace)
    record = Quantization.read(up_to("quantize", plan, workspace)["quantize"] / "quantization.json")
    found = record.held_out_kl if key == "max_kl" else record.bits_per_weight
    assert limit < found <= getattr(job.recipe, key)


def test_plan_takes_a_pipeline_file_only_alone(model, tmp_path):
    (path := tmp_path / "p.yaml").write_text(f"models: {model}\n")
    assert edgeproof.plan(path) == edgeproof.plan(model)
    with pytest.raises(InputError, match="is a pipeline file, which sets its own"):
        edgeproof.plan(path, max_size=3)
    with pytest.raises(InputError, match=r"Cannot read .*missing\.yaml"):
        edgeproof.plan(tmp_path / "missing.yaml")


@pytest.mark.parametrize(
    ("base", "sizes", "kept_in"),
    [
        ("xnnpack-8da4w", {"hidden_size": 80, "head_dim": 16}, "8 bits"),
        ("onnx-q4", {"intermediate_size": 80}, "8 bits"),
        ("gguf-q4", {"hidden_size": 80, "head_dim": 16}, "floating point"),
        ("awq", {"intermediate_size": 80}, "floating point"),
    ],
)
def test_a_width_that_no_block_fits_takes_a_wider_type(tmp_path, workspace, base, sizes, kept_in):
    original = tiny_model("llama", **sizes, initializer_range=0.05)
    plan = planned(save(original, tmp_path / "odd"), {"base": base} | QUICK)
    folders = up_to("lower", plan, workspace)
    record = Quantization.read(folders["quantize"] / "quantization.json")
    assert f"80, that the format's blocks do not fit. They are kept in {kept_in}." in record.note
    traits = FORMATS[plan.job.recipe.format]
    assert traits.model_bytes(folders["lower"]) / 1e6 <= sum(record.sizes_mb.values())
    runner = formats.get(traits.name).load(traits.model_files(folders["lower"])[0], 128)
    assert largest_kl(runner, original, random_tokens(24), [8]) < 0.01


def test_a_format_that_fits_no_layer_is_refused(tmp_path):
    odd = tiny_model("llama", hidden_size=80, intermediate_size=80, head_dim=20)
    with pytest.raises(InputError, match="none of its sizes divides this model's width, 80"):
        lowered(save(odd, tmp_path), "gguf-q8")
