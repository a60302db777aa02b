"""Run jobs through the real stages, in this process's workspace, without Prefect."""

import torch

from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.stages.execute import run_stage
from edgeproof.stages.package import package
from edgeproof.stages.plan import preflight
from edgeproof.workspace import Workspace


def planned(model, recipe="xnnpack-fp32", **settings):
    settings = {"models": model, "recipes": recipe, "context": 128} | settings
    (plan,) = preflight(document.validate(Pipeline, settings).jobs(), Workspace.open())
    return plan


def build(model, recipe="xnnpack-fp32", **settings):
    plan, workspace = planned(model, recipe, **settings), Workspace.open()
    return package(plan, workspace, [run_stage(stage, plan, workspace) for stage in plan.stages])


def lowered(model, recipe="xnnpack-fp32", **settings):
    """The artifact's folder, before any check."""
    plan, workspace = planned(model, recipe, **settings), Workspace.open()
    stages = [
        stage for stage in ("export", "calibrate", "quantize", "lower") if stage in plan.stage_keys
    ]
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
