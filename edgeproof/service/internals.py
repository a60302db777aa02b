"""All that is used of Prefect beyond its public API, and the reason that its version is bounded."""

from typing import Any

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

LOGGER = "prefect._internal"
"""It has a handler of its own, and does not propagate."""


def flush(seconds: float) -> None:
    """Send the task states and logs that this process has queued."""
    EventsWorker.drain_all(timeout=seconds)
    APILogWorker.drain_all(timeout=seconds)


def server_app(embedded: bool) -> Any:
    from prefect.server.api.server import create_app

    return create_app(ephemeral=embedded, final=True)


async def upgrade_database() -> None:
    from prefect.server.database import provide_database_interface

    database = provide_database_interface()
    await database.create_db()
    await (await database.engine()).dispose()
