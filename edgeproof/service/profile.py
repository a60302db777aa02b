"""Tell a user whose Prefect profile names a server that runs do not go there."""

import logging
import os
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)


@cache
def warn_if_ignored() -> None:
    """Reads the file itself, since importing Prefect would adopt the profile."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect")
    path = os.path.expanduser(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml")
    with suppress(OSError, ValueError, LookupError, TypeError):  # Then it names no server.
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        name = os.environ.get("PREFECT_PROFILE") or document["active"]
        if document["profiles"][name]["PREFECT_API_URL"]:
            logger.warning(
                "The Prefect profile %s names a server, but runs go to the workspace's own. "
                "Set PREFECT_API_URL to use yours.",
                name,
            )
