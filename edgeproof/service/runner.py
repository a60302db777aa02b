"""The runner of `edgeproof up`. Its arguments are a pipeline's JSON file and a pipe to write to."""

import asyncio
import os
import sys
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.runner import Runner

from edgeproof.config.pipeline import Pipeline
from edgeproof.service.client import crash_unfinished, unschedule
from edgeproof.service.deploy import deployments

POLL_SECONDS = 2


async def serve(pipeline: Pipeline, ready: int) -> None:
    runner = Runner(pipeline.name, query_seconds=POLL_SECONDS, prefetch_seconds=POLL_SECONDS)
    ids = [await runner.aadd_deployment(deployment) for deployment in deployments(pipeline)]
    # A workspace serves one pipeline, so nothing would run the firings of an earlier name.
    await unschedule(lambda other: other.id not in ids and not other.work_pool_name)
    # A run that went down with the machine would hold the schedule's one slot for ever.
    freed = GlobalConcurrencyLimitUpdate(active_slots=0)
    async with get_client() as client:
        ours = {"deployment_id": {"any_": ids}}
        await crash_unfinished(client, ours, "The service stopped during this run.")
        for deployment_id in ids:
            limit = (await client.read_deployment(deployment_id)).global_concurrency_limit
            if limit:
                await client.update_global_concurrency_limit(limit.name, freed)
    os.write(ready, b"!")
    await runner.start()


if __name__ == "__main__":
    asyncio.run(serve(Pipeline.read(Path(sys.argv[1])), int(sys.argv[2])))
