"""The software adapter: the Vulkan driver for CPUs that Chromium comes with."""

import sys
from pathlib import Path

from edgeproof.formats.onnx.running.programs import BROWSER, find_browser
from edgeproof.formats.programs import Program

DRIVER = "vk_swiftshader_icd.json"
LOADER = "libvulkan.so.1"
GPU = Program(name="gpu", title="Chromium's software GPU", install=BROWSER.install, optional=True)


def find_adapter() -> Path | None:
    """The folder with the driver and its loader. On macOS the engine takes only Metal."""
    browser = sys.platform == "linux" and find_browser()
    if not browser:
        return None
    program = Path(browser).resolve()
    folders = (program.parent, program.parent.parent / "lib" / program.name)
    return next(
        (each for each in folders if (each / DRIVER).exists() and (each / LOADER).exists()), None
    )
