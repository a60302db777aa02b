"""Find a Node and a browser that start."""

import os
import re
import shutil
import sys
from functools import cache

from edgeproof.formats.programs import Program
from edgeproof.process.subprocesses import run

MAC = sys.platform == "darwin"
OLDEST_NODE = 20
START_SECONDS = 120
NODE = Program(
    name="node",
    title=f"Node.js {OLDEST_NODE} or later",
    install="brew install node" if MAC else "sudo apt-get install nodejs npm",
)
BROWSER = Program(
    name="browser",
    title="Chromium",
    install="brew install --cask google-chrome" if MAC else "sudo apt-get install chromium",
    driver=NODE.name,
)
BROWSERS = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "microsoft-edge",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
)


@cache
def _major_version(path: str) -> int | None:
    """None if the program does not start, as Ubuntu's stub for a Chromium snap does not."""
    done = run([path, "--version"], seconds=START_SECONDS)
    version = re.search(r"(\d+)\.\d", done.output)
    return int(version[1]) if version and done.status == 0 else None


def find_node() -> str | None:
    path = shutil.which("npm") and shutil.which(os.environ.get("EDGEPROOF_NODE") or "node")
    return path if path and (_major_version(path) or 0) >= OLDEST_NODE else None


def find_browser() -> str | None:
    chosen = os.environ.get("EDGEPROOF_BROWSER")
    paths = filter(None, map(shutil.which, [chosen] if chosen else BROWSERS))
    return next(filter(_major_version, paths), None)


def missing_runtimes() -> set[str]:
    """The browser is driven from Node, so it is missing whenever Node is."""
    if not find_node():
        return {NODE.name, BROWSER.name}
    return set() if find_browser() else {BROWSER.name}
