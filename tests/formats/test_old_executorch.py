"""Apps bundle older runtimes than ours, built with XNNPACK's weights cache on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import built_in
from edgeproof.formats import FORMATS
from edgeproof.formats.executorch.checking.constants import check_constants
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.writing.lower import write_pte
from edgeproof.formats.executorch.writing.xnnpack import Subgraph
from edgeproof.graph.trace import trace
from edgeproof.quantize.store import Weights
from tests.formats.test_fallback import small
from tests.jobs import lowered, random_tokens
from tests.models import save, tiny_model

pytestmark = pytest.mark.in_process
OLDEST, LAST_THAT_FREES = FORMATS["executorch"].oldest["executorch"], "1.5.1"
RECIPES = [name for name, keys in built_in().items() if keys["format"] == "executorch"]
PROMPT = "<bos>The sea was calm"
TOKENS = random_tokens(60)
STEPS = [(0, TOKENS[:9]), (9, TOKENS[9:40]), (40, TOKENS[40:41]), (25, TOKENS[41:]), (44, [7])]


def quick(name):
    if name == "xnnpack-fp32":
        return name
    return {"base": name, "calibration_tokens": 1024}


def run_in(wheel, files, tokenizer):
    jobs = [[str(file), str(tokenizer), PROMPT, STEPS] for file in files]
    script, result = Path(__file__).with_name("old_executorch.py"), wheel / "result.json"
    command = [sys.executable, "-P", script, json.dumps(jobs), result]
    environment = os.environ | {"PYTHONPATH": str(wheel)}
    done = subprocess.run(command, env=environment, capture_output=True, check=False)
    return done, result


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folders = {version: tmp_path_factory.mktemp("wheel") for version in (OLDEST, LAST_THAT_FREES)}
    for version, folder in folders.items():
        options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder]
        subprocess.run(["uv", "pip", "install", *options, f"executorch=={version}"], check=True)
    return folders


def written(folder, family="gemma3", cache_bits=32):
    model, file = tiny_model(family).requires_grad_(False), folder / f"{family}-{cache_bits}.pte"
    graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, folder)
    write_pte(file, graph, weights, 128, 128, 2, [1], cache_bits=cache_bits)
    return file


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """Files that between them have every kind of layer and cache."""
    folder = tmp_path_factory.mktemp("layers")
    families = ("gemma2", "cohere2", "gemma3n", "qwen3_5", "ministral3", "gpt2")
    return [*(written(folder, family) for family in families), written(folder, "gemma2", 8)]


def assert_same_in(installed, files, folder):
    done, result = run_in(installed, files, folder / "tokenizer.json")
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    wheel, found = json.loads(result.read_text())
    assert Path(wheel).parent == installed
    for file, (logits, prompt_tokens) in zip(files, found, strict=True):
        runner = PteRunner(file, 128)
        for (start, tokens), old in zip(STEPS, logits, strict=True):
            runner.go_back(start)
            torch.testing.assert_close(torch.tensor(old), runner.feed(tokens)[0], atol=1e-3, rtol=0)
        assert prompt_tokens == len(Tokenizer(folder).encode(PROMPT))
        assert check_constants(file).status == "passed"


@pytest.mark.parametrize("version", [OLDEST, LAST_THAT_FREES])
def test_every_recipe_and_layer_gives_the_logits_that_were_checked(tiny, wheels, layers, version):
    folders = [lowered(tiny(), quick(name)) for name in RECIPES]
    files = [*(folder / "model.pte" for folder in folders), *layers]
    assert_same_in(wheels[version], files, folders[0])


def test_a_file_of_the_fallback_route_runs_in_the_oldest_runtime(wheels, tmp_path):
    recipe = {"base": "xnnpack-8da8w", "methods": []}
    folder = lowered(save(small("granitemoe"), tmp_path), recipe)
    assert_same_in(wheels[OLDEST], [folder / "model.pte"], folder)


def test_a_constant_inside_a_delegate_crashes_there_and_fails_its_check(
    tiny, wheels, tmp_path, monkeypatch
):
    def inside(self, values):
        return self._packed(torch.atleast_1d(torch.as_tensor(values)))

    monkeypatch.setattr(Subgraph, "constant", inside)
    file = written(tmp_path)
    assert run_in(wheels[LAST_THAT_FREES], [file], tiny() / "tokenizer.json")[0].returncode < 0
    assert "(Add, Minimum, Multiply, Subtract) read constants" in check_constants(file).detail
