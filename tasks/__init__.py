"""A Prefect task for each step of a job."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Failed
from prefect.transactions import CommitMode, transaction
from prefect.utilities.annotations import quote

from edgeproof.errors import EdgeproofError
from edgeproof.text.names import printable
from edgeproof.text.redact import redact
from edgeproof.workspace import Entry

P = ParamSpec("P")
R = TypeVar("R")


class JobTask(Generic[P, R]):
    """A task that ends in the state that says what happened."""

    def __init__(self, function: Callable[P, R], name: str | None, run_name: str) -> None:
        @wraps(function)
        def ending(*args: P.args, **kwargs: P.kwargs) -> Any:
            try:
                result = function(*args, **kwargs)
            except EdgeproofError as error:
                stopped = any(hasattr(a, "stopping") and a.stopping.is_set() for a in args)
                message = printable(redact(str(error)))
                return (Cancelled if stopped else Failed)(message=message, data=error)
            cached = isinstance(result, Entry) and result.cached
            # The run's log shows a task's message, and not its name.
            name = "Cached" if cached else "Completed"
            return Completed(name=name, message=task_run.name, data=result)

        # The workspace is the cache: Prefect's own keys ignore what files hold.
        self.task: Task[..., Any] = Task(
            ending, name, task_run_name=run_name, cache_policy=NO_CACHE, persist_result=False
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Unless it commits at once, a finished task shows as rolled back when its job fails.
        with transaction(commit_mode=CommitMode.EAGER):
            # The arguments hold no futures, so Prefect need not walk through every manifest.
            state: Any = self.task(*map(quote, args), return_state=True, **kwargs)
        result: R = state.result()
        return result


def task(run_name: str, name: str | None = None) -> Callable[[Callable[P, R]], JobTask[P, R]]:
    return lambda function: JobTask(function, name, run_name)


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect logs a failure at each task that it ends, and again as a crash with a traceback.

    A job's own line gives its cause once, with what to do.
    """
    is_task = record.name == "prefect.task_runs"
    if is_task and str(record.msg).startswith("Finished in state Failed"):
        return False
    return not (record.exc_info and isinstance(record.exc_info[1], EdgeproofError | None))


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_is_news)
