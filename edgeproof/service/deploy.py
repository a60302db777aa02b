"""A pipeline as two Prefect deployments: a form, and the pipeline on its schedule."""

import asyncio
from functools import partial
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from edgeproof.config.pipeline import Pipeline
from edgeproof.config.served import allowing
from edgeproof.errors import InputError
from edgeproof.flows import deployed
from edgeproof.service.client import check_connection, unschedule

# A firing that finds the last one still running is dropped: the next sees whatever has changed.
ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)


def deployments(pipeline: Pipeline) -> list[RunnerDeployment]:
    of = partial(
        RunnerDeployment.from_flow, name=pipeline.name, entrypoint_type=EntrypointType.MODULE_PATH
    )
    resources = pipeline.model_dump(mode="json", include=set(deployed.Resources.model_fields))
    keys = pipeline.model_dump(mode="json", exclude_defaults=True)
    scheduled = of(
        deployed.run,
        schedules=[Cron(pipeline.schedule, timezone="UTC")] if pipeline.schedule else [],
        concurrency_limit=ONE_AT_A_TIME,
        parameters={"pipeline": keys},
    )
    form = of(deployed.convert, parameters={"resources": resources, "pipeline": keys})
    return [form, scheduled]


def deploy(pipeline: Pipeline, work_pool: str, file: Path) -> None:
    """Put both deployments on a work pool of the server that Prefect's settings name."""
    if not get_current_settings().api.url:
        raise InputError(
            "No Prefect server is named. Set PREFECT_API_URL, or use `edgeproof up` to start one."
        )
    check_connection()
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise InputError(
                f"The Prefect server has no work pool called {work_pool}. "
                f"Make it with `prefect work-pool create --type process {work_pool}`."
            ) from None
    variables = allowing(pipeline)
    tag = f"file:{file.resolve()}"
    for deployment in deployments(pipeline):
        deployment.tags = [tag]
        if variables:
            deployment.job_variables = {"env": variables}
        deployment.apply(work_pool_name=work_pool)
        print(f"Deployed {deployment.full_name}")

    def is_earlier_name(other: DeploymentResponse) -> bool:
        """Builds of several projects may each have their file at one path, so that is not all."""
        if other.name == pipeline.name or tag not in other.tags:
            return False
        models = {each["model"] for each in other.parameters["pipeline"]["models"]}
        return other.work_pool_name == work_pool and any(m.model in models for m in pipeline.models)

    for name in asyncio.run(unschedule(is_earlier_name)):
        print(f"Removed the schedule of {name}, which this file had as its name before.")
    print(f"Run them with `prefect worker start --pool {work_pool}`.")
