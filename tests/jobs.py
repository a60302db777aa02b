"""Run jobs through the real stages, in this process's workspace, without Prefect."""

import random

import pytest
import torch

from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import RunnerError
from edgeproof.stages.execute import run_stage
from edgeproof.stages.judging import verdict_on
from edgeproof.stages.package import package
from edgeproof.stages.plan import preflight
from edgeproof.workspace import Workspace
from tests.models import WINDOW


def planned(model, recipe="xnnpack-fp32", **settings):
    settings = {"models": model, "recipes": recipe, "context": 128} | settings
    (plan,) = preflight(document.validate(Pipeline, settings).jobs(), Workspace.open())
    return plan


def build(model, recipe="xnnpack-fp32", **settings):
    plan, workspace = planned(model, recipe, **settings), Workspace.open()
    entries = [run_stage(stage, plan, workspace) for stage in plan.stages]
    return package(plan, verdict_on(plan, entries), workspace)


def lowered(model, recipe="xnnpack-fp32", **settings):
    """The artifact's folder, before any check."""
    plan, workspace = planned(model, recipe, **settings), Workspace.open()
    wanted = ("export", "accept", "calibrate", "quantize", "lower")
    stages = [stage for stage in plan.stages if stage in wanted]
    return [run_stage(stage, plan, workspace) for stage in stages][-1].folder


def random_tokens(count, seed=0):
    return torch.randint(5, 384, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def largest_kl(runner, model, tokens, steps):
    """Against transformers, at the end of each step. The steps repeat until the tokens run out."""
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
    runner.reset()
    position, kls = 0, []
    while position < len(tokens):
        fed = tokens[position : position + steps[len(kls) % len(steps)]]
        position += len(fed)
        actual = runner.feed(fed)[-1].double().log_softmax(-1)
        kls.append((expected[position - 1].exp() * (expected[position - 1] - actual)).sum())
    return float(torch.stack(kls).max())


def largest_kl_with_returns(runner, model, steps):
    """Every third step goes back, by up to all of the conversation, and says something else."""
    choose, tokens, kls = random.Random(0), [], []
    runner.reset()
    for index in range(30):
        if index % 3 == 2 or len(tokens) == runner.context:
            del tokens[max(0, len(tokens) - choose.choice([1, 2, 9, 30, 80])) :]
            runner.go_back(len(tokens))
        fed = random_tokens(steps[index % len(steps)], index)[: runner.context - len(tokens)]
        tokens += fed
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0, -1].double().log_softmax(-1)
        actual = runner.feed(fed)[-1].double().log_softmax(-1)
        kls.append((expected.exp() * (expected - actual)).sum())
    return float(torch.stack(kls).max())


def assert_ring_refuses(runner, model):
    """What it still holds is served exactly, and a refusal changes nothing."""
    tokens = random_tokens(40)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0]

    def feed(start, end):
        runner.go_back(start)
        torch.testing.assert_close(
            runner.feed(tokens[start:end])[0], expected[end - 1], atol=1e-4, rtol=0
        )

    assert runner.ring == WINDOW
    for start, end in ((0, WINDOW), (3, WINDOW + 1), (WINDOW, 30)):
        feed(start, end)
    for start in (1, 28):
        with pytest.raises(RunnerError):
            feed(start, 30)
    for start, end in ((30, 40), (0, 5)):
        feed(start, end)
