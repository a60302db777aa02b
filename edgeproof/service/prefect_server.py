"""A workspace's Prefect server. Its arguments are a listening socket and, if embedded, an owner."""

import asyncio
import gc
import os
import signal
import socket
import sys
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock


def main(descriptor: int, owner: str) -> None:
    gc.disable()  # Importing the server makes a great many objects, and no garbage.
    import uvicorn
    from httpx import ASGITransport
    from prefect.client.orchestration import PrefectClient

    from edgeproof.flows import internals
    from edgeproof.service.client import crash_unfinished

    app = internals.server_app(embedded=bool(owner))
    home = Path(os.environ["PREFECT_HOME"])
    migrated = home / f"migrated-{version('prefect')}"
    creating = home / "creating"
    with FileLock(home / "migration.lock"):
        if creating.exists() or not (home / "prefect.db").exists():
            creating.touch()
            for part in [*home.glob("prefect.db*"), *home.glob("migrated-*")]:
                part.unlink()  # What a killed first start left.
        if not migrated.exists():
            asyncio.run(internals.upgrade_database())
            migrated.touch()
        creating.unlink(missing_ok=True)
    gc.freeze()
    gc.enable()

    async def serve() -> None:
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        await uvicorn.Server(config).serve([socket.socket(fileno=descriptor)])
        if owner:  # Only now are all of its runs' states in the database.
            direct = PrefectClient("http://-/api", httpx_settings={"transport": ASGITransport(app)})
            ours = {"flow_version": {"any_": [owner]}}
            await crash_unfinished(direct, ours, "Its process was killed.")
        os._exit(0)  # Taking the interpreter apart would keep the parent waiting for a second.

    signal.signal(signal.SIGTERM, lambda *_: None)  # Uvicorn raises it again once it has stopped.
    asyncio.run(serve())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
