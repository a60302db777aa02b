"""Convert language models, check each file in its real runtime, and publish what passes."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgeproof.errors import EdgeproofError, InputError, PublishError

# Telemetry stays off unless the user turns it on. MLflow ignores DO_NOT_TRACK=1.
for _name, _value in {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    os.environ.setdefault(_name, _value)

__all__ = [
    "EdgeproofError",
    "InputError",
    "Planned",
    "PublishError",
    "Result",
    "compare",
    "convert",
    "load",
    "plan",
    "publish_folder",
    "releases",
    "rollback",
    "run",
    "sweep",
    "verify",
]

if TYPE_CHECKING:
    from edgeproof.api import (
        Planned,
        Result,
        compare,
        convert,
        load,
        plan,
        publish_folder,
        releases,
        rollback,
        run,
        sweep,
        verify,
    )


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `edgeproof --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'edgeproof' has no attribute {name!r}")
    return getattr(import_module("edgeproof.api"), name)
