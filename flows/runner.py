"""The runner of `edgeproof up`: `python -m` this with a pipeline's JSON file and a descriptor."""

import asyncio
import os
import sys
from pathlib import Path

from edgeproof.config.pipeline import Pipeline
from edgeproof.flows.tether import follow_parent

GRACE_SECONDS = 45
"""Prefect gives a cancelled flow 30 seconds."""
POLL_SECONDS = 2


async def serve(pipeline: Pipeline, ready: int) -> None:
    from prefect import get_client
    from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.runner import Runner
    from prefect.states import Crashed

    from edgeproof.flows.deployments import deployments

    runner = Runner(pipeline.name, query_seconds=POLL_SECONDS, prefetch_seconds=POLL_SECONDS)
    ids = [await runner.aadd_deployment(deployment) for deployment in deployments(pipeline)]
    # A run that went down with the machine would hold the schedule's one slot for ever.
    unfinished = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
    stale = FlowRunFilter.model_validate({"deployment_id": {"any_": ids}, "state": unfinished})
    freed = GlobalConcurrencyLimitUpdate(active_slots=0)
    async with get_client() as client:
        for run in await client.read_flow_runs(flow_run_filter=stale):
            message = "The service stopped during this run."
            await client.set_flow_run_state(run.id, Crashed(message=message), force=True)
        for deployment_id in ids:
            if limit := (await client.read_deployment(deployment_id)).global_concurrency_limit:
                await client.update_global_concurrency_limit(limit.name, freed)
    os.write(ready, b"!")
    os.close(ready)
    await runner.start()


if __name__ == "__main__":
    follow_parent(GRACE_SECONDS)
    asyncio.run(serve(Pipeline.read(Path(sys.argv[1])), int(sys.argv[2])))
