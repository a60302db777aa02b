"""What the written model computes in the engine, and what its bytes are."""

import subprocess
import sys
from functools import partial

import litert_lm
import pytest
import torch

from edgeproof.errors import RunnerError
from edgeproof.formats.litertlm import format as target
from edgeproof.formats.litertlm.container import Container
from edgeproof.formats.litertlm.running.engine import open_engine, rewind
from edgeproof.formats.litertlm.running.runner import EngineRunner
from edgeproof.formats.litertlm.writing import decoder
from edgeproof.formats.litertlm.writing.tflite import Model
from edgeproof.quantize.graph_network import Simulation
from edgeproof.quantize.model import quantize_model
from tests.formats.litertlm.files import CONTEXT, exported, written
from tests.jobs import largest_kl, random_tokens
from tests.models import FAMILIES, save, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_transformers_logits_to_the_last_position(tiny, tmp_path, family):
    export = exported(tiny(family), tmp_path / "work")
    runner = EngineRunner(written(export), 0)
    assert runner.context == CONTEXT
    for seed, steps in enumerate(([1, 5, 40, 2, 1, 33], [140, 1, 3], [CONTEXT])):
        assert largest_kl(runner, export.model, random_tokens(CONTEXT, seed), steps) < 1e-8
    with pytest.raises(RunnerError, match="its context ends at 256"):
        runner.feed([5])


@pytest.mark.parametrize(("family", "step"), [("gemma3", 20), ("lfm2", 0), ("qwen3_5", 0)])
def test_an_app_may_go_back_and_in_a_recurrent_model_to_the_start(tiny, tmp_path, family, step):
    export = exported(tiny(family), tmp_path / "work")
    runner = EngineRunner(written(export), 0)
    first = random_tokens(100)
    runner.feed(first)
    rewind(runner._session, step)
    runner.position = step
    other = random_tokens(3, seed=1)
    expected = export.model(torch.tensor([first[:step] + other])).logits[0, -1:].detach()
    torch.testing.assert_close(runner.feed(other), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("context", [64, 101, 2021])
def test_a_context_of_any_length_is_filled(tiny, tmp_path, context):
    """The engine takes a cache whose length is prime, as 2021 + 32 is, for one of any length."""
    export = exported(tiny("llama"), tmp_path / "work", context=context)
    runner = EngineRunner(written(export), 0)
    assert runner.context == context
    assert largest_kl(runner, export.model, random_tokens(context), [context - 3, 2, 1]) < 1e-8


@pytest.mark.parametrize(
    ("family", "changes", "layouts"),
    [
        ("gemma3", {"base": "litertlm-q8"}, {(8, True)}),
        ("llama", {"base": "litertlm-q4", "methods": [], "bits_per_weight": 4.5}, {(4, False)}),
        ("gpt2", {"base": "litertlm-q4", "group_size": "row", "max_kl": 50}, {(4, True)}),
        (
            "gemma4",
            {"base": "litertlm-q4", "bits_per_weight": 6, "budget": "task"},
            {(4, False), (8, True)},
        ),
    ],
)
def test_the_file_computes_what_the_quantiser_simulated(tmp_path, family, changes, layouts):
    tables = {"vocab_size_per_layer_input": 8192} if family == "gemma4" else {}
    source = save(tiny_model(family, vocab_size=8192, **tables), tmp_path / "tiny")
    export = exported(source, tmp_path / "work", changes)
    rows = torch.tensor(random_tokens(1024)).view(8, 128)
    report = quantize_model(target.network(export), export.recipe, rows)
    stored = filter(None, (export.weights.matrix(layer.name) for layer in export.graph.linears))
    found = {(each.bits, each.scales.shape[1] == 1) for each in stored}
    assert found >= layouts

    file = written(export)
    tokens = random_tokens(24, seed=1)
    actual = EngineRunner(file, 0).feed(tokens, keep=20)
    simulation = Simulation(export.graph, export.weights, export.scheme)
    simulated = simulation.run(torch.tensor([tokens]))[0, -20:].detach()
    # The two round activations alike, but a tie may fall either way.
    assert (actual - simulated).abs().mean() < 0.03 * simulated.std()
    # A tied table that was stored twice would overrun the quantiser's count.
    assert file.stat().st_size <= sum(report.sizes_mb.values()) * 1e6


@pytest.mark.parametrize("group_size", [32, "row"])
def test_a_row_of_zeros_loads(tmp_path, group_size):
    model = tiny_model("llama")
    model.lm_head.weight.data[7] = 0
    recipe = {"base": "litertlm-q4", "methods": [], "group_size": group_size}
    export = exported(save(model, tmp_path / "tiny"), tmp_path / "work", recipe)
    quantize_model(target.network(export), export.recipe, None)
    assert EngineRunner(written(export), 0).feed([5, 6])[0, 7] == 0


def test_the_same_inputs_give_the_same_bytes_in_another_process(tiny, tmp_path):
    source = tiny("gemma4")
    script = (
        "import sys, pathlib; from tests.formats.litertlm.files import *; "
        "print(written(exported(*map(pathlib.Path, sys.argv[1:]))))"
    )
    command = [sys.executable, "-c", script, source, tmp_path / "other"]
    other = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    with open(other, "rb") as file:
        assert written(exported(source, tmp_path / "work")).read_bytes() == file.read()


def test_weights_past_2_gb_are_found(tiny, tmp_path, monkeypatch):
    def scores(file):
        with open_engine(file) as engine:
            session = engine.create_session(apply_prompt_template=False)
            session.run_prefill(["The river"])
            return session.run_text_scoring([" runs south"]).token_scores

    def padded():
        model = Model()
        model.streamed(2**31, partial(iter, [bytes(2**24)] * 2**7))
        return model

    expected = scores(written(exported(tiny("llama"), tmp_path / "small")))
    monkeypatch.setattr(decoder, "Model", padded)
    large = written(exported(tiny("llama"), tmp_path / "large"))
    try:
        assert large.stat().st_size > 2**31
        assert scores(large) == expected
    finally:
        large.unlink()


def test_the_file_says_what_the_source_asks_for(tmp_path):
    model = tiny_model("gemma4")
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=7, top_p=0.75)
    file = written(exported(save(model, tmp_path / "tiny"), tmp_path / "work"))
    with litert_lm.ModelInfo(file) as info:
        sampler = info.llm.default_sampler_params
        assert (sampler.temperature, sampler.top_k, sampler.top_p) == (0.5, 7, 0.75)
        assert (info.max_context_tokens, info.is_dynamic_context) == (CONTEXT, False)
    roles = {section.labels.get("model_type") for section in Container(file).sections}
    assert "tf_lite_per_layer_embedder" in roles
