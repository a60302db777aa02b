"""A task runner that Ctrl-C can leave."""

from concurrent.futures import Future
from contextvars import copy_context
from threading import Semaphore, Thread
from typing import Any
from uuid import uuid4

from prefect import Task
from prefect.futures import PrefectConcurrentFuture
from prefect.task_engine import run_task_sync
from prefect.task_runners import ThreadPoolTaskRunner


class DaemonTaskRunner(ThreadPoolTaskRunner[Any]):
    """Prefect's own pool joins its threads on the way out, which waits for a whole upload."""

    def __init__(self, max_workers: int) -> None:
        super().__init__(max_workers)
        self._slots = Semaphore(max_workers)

    def submit(
        self,
        task: Task[..., Any],
        parameters: dict[str, Any],
        wait_for: Any = None,
        dependencies: Any = None,
    ) -> PrefectConcurrentFuture[Any]:
        future: Future[Any] = Future()
        run_id = uuid4()

        def run() -> None:
            with self._slots:
                if not future.set_running_or_notify_cancel():
                    return
                try:
                    future.set_result(
                        run_task_sync(
                            task, run_id, None, parameters, wait_for, "state", dependencies
                        )
                    )
                except BaseException as error:
                    future.set_exception(error)

        Thread(target=copy_context().run, args=(run,), daemon=True).start()
        return PrefectConcurrentFuture(run_id, future)
