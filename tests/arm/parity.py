"""`make test-arm`. The file's name keeps it out of pytest's default run."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from edgeproof.checks.divergence import kl_between
from edgeproof.checks.probes import passage
from edgeproof.config.gates import BUDGETS
from edgeproof.config.recipe import built_in
from edgeproof.formats.executorch.running.runner import PteRunner
from tests.arm.emulator import Core
from tests.jobs import lowered

CORES = {
    "neon": ("cortex-a53", set()),
    "dot": ("cortex-a76", {"sdot"}),
    "i8mm": ("max,sve=off,sme=off", {"sdot", "smmla"}),
}
RECIPES = [name for name, keys in built_in().items() if keys["format"] == "executorch"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [(family, recipe) for family in ("gemma3", "llama") for recipe in RECIPES]
CONTEXT = 128
# A prompt, an answer token by token, and a return past the tiny window to feed the answer again.
STEPS = [(0, 24), *((at, at + 1) for at in range(24, 62)), (24, 64)]


def play(runner, tokens):
    logits = []
    for start, end in STEPS:
        runner.go_back(start)
        logits.append(runner.feed(tokens[start:end])[-1])
    return torch.stack(logits)


@pytest.fixture(scope="module")
def converted(tiny):
    """A model's file, some tokens, and the original's logits at the end of each step."""

    @cache
    def convert(name, recipe):
        source = name if name == SMOLLM2 else tiny(name)
        tokens = AutoTokenizer.from_pretrained(source).encode(passage("prose"))[:CONTEXT]
        original = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, attn_implementation="eager"
        )
        with torch.no_grad():
            logits = original(torch.tensor([tokens])).logits[0, [end - 1 for _, end in STEPS]]
        return lowered(source, recipe, context=CONTEXT) / "model.pte", tokens, logits

    return convert


@pytest.fixture(scope="module", params=CORES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def core(kind, tmp_path_factory):
    core = Core(CORES[kind][0], tmp_path_factory.mktemp(kind))
    with core.process:
        yield core


def test_a_core_multiplies_with_the_instructions_that_it_has(kind, core, converted):
    file, tokens, _ = converted("gemma3", "xnnpack-8da8w")
    core.load(file)
    play(core, tokens)
    assert core.instructions() & {"sdot", "smmla"} == CORES[kind][1]


@pytest.mark.parametrize(("name", "recipe"), [*CASES, (SMOLLM2, "xnnpack-8da8w")])
def test_a_file_is_within_its_budget(kind, core, converted, name, recipe, capsys):
    file, tokens, expected = converted(name, recipe)
    core.load(file)
    kl = kl_between(expected, play(core, tokens))
    native = kl_between(expected, play(PteRunner(file, CONTEXT), tokens))
    with capsys.disabled():
        print(f"\n{kind}, {name}, {recipe}: KL {kl:.2g}, and {native:.2g} on this machine ", end="")
    assert kl <= BUDGETS[built_in()[recipe]["budget"]].max_kl
