"""Bind a job's verdict to the artifact's files, in one folder with its card and its report."""

import os
import shutil
from pathlib import Path

from edgeproof.outcome import Outcome
from edgeproof.publish.card import write_card
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import (
    MANIFEST,
    REPORT,
    File,
    read_manifest,
)
from edgeproof.stages.download import tokenizer_file
from edgeproof.stages.keys import code
from edgeproof.stages.mending.advice import advised
from edgeproof.stages.mending.saved import RECIPE, mended_recipe
from edgeproof.stages.records import LOWERING_EVIDENCE, JobPlan
from edgeproof.tracking.report import job_report
from edgeproof.workspace import Usage, Workspace, files_in

SHARED_FROM_BYTES = 2**26
"""Users edit small files, and the card may add to a notice. Only weights are hard-linked."""


def link_or_copy(source: Path, target: Path) -> None:
    """Put one of an artifact's files into another folder of the workspace."""
    target.parent.mkdir(exist_ok=True)
    copy = os.link if source.stat().st_size > SHARED_FROM_BYTES else shutil.copyfile
    copy(source, target)


def package(plan: JobPlan, outcome: Outcome, workspace: Workspace) -> Outcome:
    """The outcome with its folder and, if it failed, with advice."""
    lowered = workspace.place("lower", plan.stage_keys["lower"])
    if outcome.status == "failed":
        outcome = advised(outcome, plan.as_given, tokenizer_file(plan.checkpoint).trimmable)
    manifest = outcome.manifest
    assert manifest
    report = job_report(outcome.but(cached=False))
    recipe = mended_recipe(plan.as_given, manifest)

    def build(folder: Path) -> Usage:
        for name, path in files_in(lowered).items():
            if name == LOWERING_EVIDENCE:
                continue
            link_or_copy(path, folder / name)
        write_card(folder, manifest)
        (folder / REPORT).write_text(report, encoding="utf-8", errors="replace")
        files = {
            name: File(sha256=workspace.digest(path), size=path.stat().st_size)
            for name, path in files_in(folder).items()
            if name != REPORT or plan.job.publish_rows
        }
        manifest.but(files=files).write(folder / MANIFEST)
        if recipe:  # It is not listed, and so not published, since it may hold a path.
            (folder / RECIPE).write_text(recipe, encoding="utf-8")
        return Usage()

    contents = workspace.digests(lowered)
    key = fingerprint(manifest, report, recipe, plan.job.publish_rows, contents, code(__name__))
    folder = workspace.make("package", key, build).folder
    return outcome.but(
        folder=folder,
        manifest=read_manifest(folder),
        report=folder / REPORT,
        recipe_file=folder / RECIPE if recipe else None,
    )
