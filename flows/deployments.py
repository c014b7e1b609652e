"""The deployments, their schedules, and the process that starts their runs."""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import settings
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.callables import ParameterSchema

from hloflow.flows import abandoned
from hloflow.flows.batching import batch
from hloflow.flows.cluster.cluster_class import cluster_arguments
from hloflow.flows.conversion import convert
from hloflow.flows.schedules import read_jobs
from hloflow.flows.server import prefect_server
from hloflow.flows.validation import validate
from hloflow.spec.credentials import redact
from hloflow.spec.job_file import Schedule
from hloflow.spec.options import Options
from hloflow.storage.fs import files, globs
from hloflow.tasks.operations.batch.jobs import folder_of

_POLL_SECONDS = 3
_SWEEP_SECONDS = 10
_USUAL_OPTIONS = {"options": ("target", "dtype", "overwrite"), "overrides": ("overwrite",)}
_ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)
"""A run that is due while the last goes on is dropped: the next finds all that it would have."""


@dataclass(frozen=True)
class Service:
    ui_url: str
    api_url: str
    deployments: dict[str, list[str]]
    """Each one's schedules, in words."""
    password_file: str | None
    """None where the user chose the password."""


def serve(
    jobs: str | None, name: str | None, port: int, given: Options, ready: Callable[[Service], None]
) -> None:
    """Start the deployments' runs until interrupted. `ready` is called once they are registered."""
    wanted = deployments(jobs, name, given)
    with prefect_server(port) as server:
        server.wait()
        chosen = settings.get_current_settings().runner
        polled = chosen.poll_frequency if "poll_frequency" in chosen.model_fields_set else None
        runner = Runner(
            name="hloflow",
            query_seconds=polled or _POLL_SECONDS,
            prefetch_seconds=0,
            heartbeat_seconds=abandoned.HEARTBEAT_SECONDS,
        )
        ids = [cast(UUID, runner.add_deployment(deployment)) for deployment in wanted]
        os.environ[abandoned.SERVICE_VARIABLE] = str(os.getpid())
        began, own = datetime.now(UTC), server.process is not None

        def sweep(before: datetime = began, *, recount: bool = False) -> None:
            # The next periodic check tries again.
            with suppress(httpx.HTTPError, ObjectNotFound):
                if abandoned.end_abandoned(ids, before, own_server=own) or recount:
                    abandoned.recount_slots(ids)

        sweep(recount=True)
        ui_url = None if server.process else settings.get_current_settings().ui_url
        listed = {f"{each.flow_name}/{each.name}": _in_words(each) for each in wanted}
        ui_url = redact(ui_url or server.url.removesuffix("/api"))
        ready(Service(ui_url, redact(server.url), listed, server.password_file))
        asyncio.run(_until_signalled(runner, sweep))
        sweep(datetime.now(UTC))


async def _until_signalled(runner: Runner, sweep: Callable[[], None]) -> None:
    """Told to stop, a service cancels its runs, pauses its schedules and exits with 0."""
    running, told = asyncio.ensure_future(runner.start()), asyncio.Event()
    await asyncio.sleep(0)  # The runner installs a handler of its own as it starts.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    for number in (signal.SIGINT, signal.SIGTERM, *hangup):
        asyncio.get_running_loop().add_signal_handler(number, told.set)
    ends = [running, asyncio.ensure_future(told.wait())]
    while not any(each.done() for each in ends):
        await asyncio.to_thread(sweep)
        await asyncio.wait(ends, timeout=_SWEEP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    if runner.started:
        await runner.astop()
    else:
        running.cancel()
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()


def deployments(jobs: str | None, name: str | None, given: Options) -> list[RunnerDeployment]:
    """`given` chooses the cluster: it wins over the file's, and fills in the forms."""
    overrides = given.model_dump(mode="json", exclude_defaults=True)
    cluster, batches, checks = given, list[Any](), list[Any]()
    batch_parameters: dict[str, Any] = {"overrides": overrides}
    if jobs:
        job_file, folder = read_jobs(jobs, given)[0], folder_of(jobs)
        cluster, batch_parameters["jobs"] = job_file.cluster, files.absolute(jobs)
        for schedule in job_file.schedules:
            if schedule.validate:
                asked: dict[str, object] = {"bundle": globs.resolve(schedule.validate, folder)}
                asked |= {"no_executables": True} if schedule.no_executables else {}
                if schedule.key:
                    asked["key"] = globs.resolve(schedule.key, folder)
                elif schedule.key is None and any(job.options.sign for job in job_file.jobs):
                    asked["signed_by_jobs"] = files.absolute(jobs)
                checks.append(_cron(schedule, **asked))
            else:
                batches.append(_cron(schedule))
    cluster_arguments(cluster)  # It refuses secrets, which would be stored with the deployments.
    name = name or (posixpath.splitext(posixpath.basename(jobs))[0] if jobs else "hloflow")
    name = re.sub(r"[/%&<>]", "-", name)  # Prefect refuses these.

    def deploy(flow: Any, parameters: Any, schedules: Sequence[Any], **more: Any) -> Any:
        common = {"entrypoint_type": EntrypointType.MODULE_PATH, "schedules": schedules}
        summary = flow.description.partition("\n")[0]
        made = flow.to_deployment(
            name, parameters=parameters, description=summary, **common, **more
        )
        made._parameter_openapi_schema = _short_form(flow.parameters, parameters)
        return made

    form = cluster.model_dump(mode="json", exclude_defaults=True)
    return [
        deploy(convert, {"options": form}, []),
        deploy(
            batch, batch_parameters, batches, concurrency_limit=_ONE_AT_A_TIME if jobs else None
        ),
        deploy(validate, {"scheduler": cluster.scheduler}, checks),
    ]


def _short_form(schema: ParameterSchema, given: dict[str, Any]) -> ParameterSchema:
    """The form opens with the usual options and those that are `given`. A tab has them all."""
    schema = schema.model_copy(deep=True)
    for name, usual in _USUAL_OPTIONS.items():
        if field := schema.properties.get(name):
            every = schema.definitions["Options"] | {"title": "All options"}
            shown = {key: every["properties"][key] for key in (*usual, *given[name])}
            few = every | {"title": "Usual options", "properties": shown}
            kept = {key: field[key] for key in ("title", "description", "position") if key in field}
            schema.properties[name] = kept | {"anyOf": [few, every]}
    return schema


def _cron(schedule: Schedule, **parameters: object) -> Any:
    return Cron(schedule.cron, timezone=schedule.timezone, parameters=parameters)


def _in_words(deployment: RunnerDeployment) -> list[str]:
    crons: list[Any] = [each.schedule for each in deployment.schedules or ()]
    return [f"{each.cron} ({each.timezone})" for each in crons]
