"""The Prefect server of a workspace: `python -m` this with a listening socket's descriptor."""

import asyncio
import gc
import os
import signal
import socket
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import UUID

from filelock import FileLock

from edgeproof.flows.tether import follow_parent


def main(descriptor: int, mode: str) -> None:
    follow_parent(grace_seconds=10)
    gc.disable()  # Importing the server makes a great many objects, and no garbage.
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=mode == "embedded", final=True)
    home = Path(os.environ["PREFECT_HOME"])
    _migrate(home)
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Uvicorn raises it again once it has stopped.
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])
    if (journal := journal_of(home, os.getpid())).exists():
        asyncio.run(_crash([UUID(line) for line in journal.read_text().split()]))
        journal.unlink()
    os._exit(0)  # Taking the interpreter apart would keep the parent waiting for a second.


def journal_of(home: Path, server_pid: int) -> Path:
    """The file in which a server's parent lists the flow runs that it starts."""
    return home / f"runs-of-{server_pid}"


async def _crash(run_ids: list[UUID]) -> None:
    """End the runs of a parent that was killed, which would otherwise show as running for ever."""
    from prefect.server.database import provide_database_interface
    from prefect.server.models import flow_runs, task_runs
    from prefect.server.schemas.filters import FlowRunFilter, TaskRunFilter
    from prefect.server.schemas.states import Crashed

    unfinished = {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    ours = {"id": {"any_": run_ids}}
    runs, running = map(FlowRunFilter.model_validate, (ours, ours | unfinished))
    tasks, message = TaskRunFilter.model_validate(unfinished), "Its process was killed."
    read_tasks: Any = task_runs.read_task_runs  # Prefect's decorator hides these two's types.
    read_flows: Any = flow_runs.read_flow_runs
    async with provide_database_interface().session_context(begin_transaction=True) as session:
        for task in await read_tasks(session, None, runs, tasks):
            await task_runs.set_task_run_state(session, task.id, Crashed(message=message), True)
        for run in await read_flows(session, flow_run_filter=running):
            await flow_runs.set_flow_run_state(session, run.id, Crashed(message=message), True)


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
