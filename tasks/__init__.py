"""A Prefect task for each step of a job."""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote

P = ParamSpec("P")
R = TypeVar("R")


class Step(Generic[P, R]):
    """A task whose arguments hold no futures, so Prefect need not walk through every manifest."""

    def __init__(self, function: Callable[P, R], name: str | None, run_name: str) -> None:
        # The workspace is the cache: Prefect's own keys ignore what files hold.
        self.task: Task[..., Any] = Task(
            function, name, task_run_name=run_name, cache_policy=NO_CACHE, persist_result=False
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.task(*map(quote, args), **kwargs)
        return result


def step(run_name: str, name: str | None = None) -> Callable[[Callable[P, R]], Step[P, R]]:
    return lambda function: Step(function, name, run_name)
