"""Reports that belong in no artifact's folder."""

from pathlib import Path

from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import REPORT
from edgeproof.workspace import Usage, Workspace


def stored_report(report: str, workspace: Workspace) -> Path:
    """The path of this HTML in the workspace."""

    def write(folder: Path) -> Usage:
        (folder / REPORT).write_text(report, encoding="utf-8", errors="replace")
        return Usage()

    return workspace.make("report", fingerprint(report), write).folder / REPORT
