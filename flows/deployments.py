"""A pipeline file as two Prefect deployments: a form, and the pipeline on its schedule."""

from prefect import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError
from edgeproof.flows import deployed
from edgeproof.flows.attached import check_connection

# A firing that finds the last one still running is dropped: the next sees whatever has changed.
ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)


def deployments(pipeline: Pipeline) -> list[RunnerDeployment]:
    resources = pipeline.model_dump(mode="json", include=set(deployed.Resources.model_fields))
    on_demand = RunnerDeployment.from_flow(
        deployed.convert,
        pipeline.name,
        parameters={"resources": resources},
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    scheduled = RunnerDeployment.from_flow(
        deployed.run,
        pipeline.name,
        schedules=_schedules(pipeline),
        concurrency_limit=ONE_AT_A_TIME,
        parameters={"pipeline": pipeline.model_dump(mode="json", exclude_defaults=True)},
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    return [on_demand, scheduled]


def register(pipeline: Pipeline, work_pool: str) -> list[str]:
    """Put both deployments on an existing server's work pool, and return their names."""
    both = deployments(pipeline)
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
    for deployment in both:
        deployment.apply(work_pool_name=work_pool)
    return [deployment.full_name for deployment in both]


def _schedules(pipeline: Pipeline) -> list[CronSchedule]:
    try:
        return [CronSchedule(cron=pipeline.schedule, timezone="UTC")] if pipeline.schedule else []
    except ValueError:
        raise InputError(
            f"schedule: {pipeline.schedule!r} is not a cron expression. "
            'Use five fields, such as "0 3 * * *" for 03:00 UTC every day.'
        ) from None
