"""What is asked of a Prefect server from outside a flow."""

from collections.abc import Callable
from typing import Any

from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.states import Crashed

from edgeproof.errors import EdgeproofError

SCHEDULED_FLOW = "edgeproof-pipeline"
UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}


def check_connection() -> None:
    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
        if error:
            raise EdgeproofError(
                f"The Prefect server at {client.api_url.copy_with(userinfo=b'')} does not answer "
                f"({type(error).__name__}). Start it, or unset PREFECT_API_URL to run without one."
            )


async def crash_unfinished(client: PrefectClient, which: dict[str, Any], message: str) -> None:
    """End flow runs that have lost their process, and would otherwise be running for ever."""
    runs, running = map(FlowRunFilter.model_validate, (which, which | UNFINISHED))
    tasks = TaskRunFilter.model_validate(UNFINISHED)
    for task in await client.read_task_runs(flow_run_filter=runs, task_run_filter=tasks):
        await client.set_task_run_state(task.id, Crashed(message=message), force=True)
    for run in await client.read_flow_runs(flow_run_filter=running):
        await client.set_flow_run_state(run.id, Crashed(message=message), force=True)


async def unschedule(is_stale: Callable[[DeploymentResponse], bool]) -> list[str]:
    """Remove these pipelines' schedules, with their queued runs. Returns those that had one."""
    ours = FlowFilter.model_validate({"name": {"any_": [SCHEDULED_FLOW]}})
    async with get_client() as client:
        deployments = await client.read_deployments(flow_filter=ours)
        stale = [each for each in deployments if each.schedules and is_stale(each)]
        for deployment in stale:
            for schedule in deployment.schedules:
                await client.delete_deployment_schedule(deployment.id, schedule.id)
    return [deployment.name for deployment in stale]
