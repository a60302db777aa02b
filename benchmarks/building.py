"""Run edgeproof's stages without Prefect and MLflow, whose start-up is measured apart."""

import os
import shutil
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.files import write_json
from edgeproof.checkpoint.source import download
from edgeproof.config.pipeline import Pipeline
from edgeproof.stages.execute import run_stage
from edgeproof.stages.plan import preflight
from edgeproof.stages.records import JobPlan
from edgeproof.stages.table import GATES
from edgeproof.workspace import Entry, Workspace


def with_config(source: Path, config: dict[str, Any], folder: Path) -> Path:
    """A linked copy of a checkpoint."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source.absolute(), folder, copy_function=os.symlink)
    (folder / "config.json").unlink()
    write_json(folder / "config.json", config)
    return folder


def plan_of(model: str, recipe: Any, context: int = 2048) -> JobPlan:
    pipeline = Pipeline.model_validate({"models": model, "recipes": recipe, "context": context})
    (plan,) = preflight(pipeline.jobs(), Workspace.open())
    assert isinstance(plan, JobPlan)
    return plan


def build(plan: JobPlan, checks: bool) -> dict[str, Entry]:
    """A cached stage reports the time and memory of the run that made it."""
    workspace = Workspace.open()
    download(plan.checkpoint, workspace)
    stages = [stage for stage in plan.stages if checks or stage not in ("reference", *GATES)]
    return {stage: run_stage(stage, plan, workspace) for stage in stages}
