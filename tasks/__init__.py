"""Thin Prefect tasks."""

from collections.abc import Callable
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote


class Step(Task[..., Any]):
    """A task whose arguments hold no futures, so Prefect need not walk through every manifest."""

    def __call__(self, *arguments: Any) -> Any:  # type: ignore[override]
        return super().__call__(*map(quote, arguments))


def step(task_run_name: str, name: str | None = None) -> Callable[[Callable[..., Any]], Step]:
    # The workspace is the cache: Prefect's own keys ignore what files hold.
    return lambda function: Step(
        function,
        name=name,
        task_run_name=task_run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
