"""The Prefect server of a workspace: `python -m` this with a listening socket's descriptor."""

import asyncio
import gc
import os
import socket
import sys
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from edgeproof.flows.tether import follow_parent


def main(descriptor: int, mode: str) -> None:
    follow_parent(grace_seconds=10)
    gc.disable()  # Importing the server makes a great many objects, and no garbage.
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=mode == "embedded", final=True)
    _migrate(Path(os.environ["PREFECT_HOME"]))
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _migrate(home: Path) -> None:
    """Once for each version of Prefect, and by one process at a time."""
    from prefect.server.database import provide_database_interface

    async def upgrade() -> None:
        database = provide_database_interface()
        await database.create_db()
        await (await database.engine()).dispose()

    migrated, creating = home / f"migrated-{version('prefect')}", home / "creating"
    with FileLock(home / "migration.lock"):
        if creating.exists() or not (home / "prefect.db").exists():
            creating.touch()
            for part in [*home.glob("prefect.db*"), *home.glob("migrated-*")]:
                part.unlink()  # What a killed first start left.
        if not migrated.exists():
            asyncio.run(upgrade())
            migrated.touch()
        creating.unlink(missing_ok=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
