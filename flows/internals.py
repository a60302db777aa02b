"""All that is used of Prefect beyond its public API, and the reason that its version is bounded."""

from contextvars import ContextVar
from typing import Any

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings

LOGGER = "prefect._internal"
"""It has a handler of its own, and does not propagate."""


def flush(seconds: float) -> None:
    """Send the task states and logs that this process has queued."""
    EventsWorker.drain_all(timeout=seconds)
    APILogWorker.drain_all(timeout=seconds)


def server_app(embedded: bool) -> Any:
    """Prefect's app, in which a request's transaction takes SQLite's write lock first.

    Submitting a run reads and then writes. If another writer comes between, SQLite fails the
    transaction without waiting, Prefect answers 503, and its UI does not try again.
    """
    from prefect.server.api.server import create_app
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import set_database_config

    locking = ContextVar("locking", default=False)

    class Sqlite(AioSqliteConfiguration):
        def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
            return super().begin_transaction(session, with_for_update or locking.get())

    url = get_current_settings().server.database.connection_url
    assert url
    set_database_config(Sqlite(url.get_secret_value()))
    app = create_app(ephemeral=embedded, final=True)

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        # A task run's change of state can open a second transaction inside its first.
        locking.set(scope["type"] == "http" and not scope["path"].startswith("/api/task_runs"))
        await app(scope, receive, send)

    return serve


async def upgrade_database() -> None:
    from prefect.server.database import provide_database_interface

    database = provide_database_interface()
    await database.create_db()
    await (await database.engine()).dispose()
