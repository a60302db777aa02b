"""Thin Prefect tasks."""

from functools import partial

from prefect import task
from prefect.cache_policies import NO_CACHE

# The workspace is the cache: Prefect's own keys ignore what files hold.
step = partial(task, cache_policy=NO_CACHE, persist_result=False)
