"""What our flows have in common: a server, descriptive run names, and no stored secrets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow, get_client
from prefect.context import FlowRunContext
from pydantic import WithJsonSchema

from hloflow.flows.abandoned import tie_to_service
from hloflow.flows.server import configured_server, lasting_server
from hloflow.spec import credentials

P = ParamSpec("P")
R = TypeVar("R")

Location = Annotated[str, WithJsonSchema({"type": "string", "pattern": credentials.PLAIN_LOCATION})]
"""A path or URL. The server refuses a run whose URL holds credentials, and so never stores them."""


class _DiscreetFlow(Flow[P, R]):
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """With no server configured, use ours. A caller's own flow has one already."""
        run: Callable[..., Any] = super().__call__
        if configured_server() or FlowRunContext.get():
            return run(*arguments, **named)
        with lasting_server().in_use():
            return run(*arguments, **named)

    def with_options(self, **options: Any) -> Flow[P, R]:
        changed = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect's copy is a plain flow.
        return changed

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().validate_parameters(_without_line_ends(parameters))

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        stored: dict[str, Any] = credentials.scrub(super().serialize_parameters(parameters))
        return stored


def _without_line_ends(value: Any) -> Any:
    """Each text field of a form takes Enter as a part of its value."""
    if isinstance(value, dict):
        return {key: _without_line_ends(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_line_ends, value))
    return value.strip("\r\n") if isinstance(value, str) else value


def flow(name: str, *subjects: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Declare a flow whose runs are named after the locations in these parameters."""

    def run_name() -> str:
        context = FlowRunContext.get()
        given = (context and context.parameters) or {}
        return f"{name} {' to '.join(short(given[subject]) for subject in subjects)}"

    return lambda function: _DiscreetFlow(
        function, name=name, flow_run_name=run_name, persist_result=False
    )


def short(location: str) -> str:
    """Its last two parts, which are what tells one checkpoint from another."""
    return "/".join(credentials.redact(location).rstrip("/").split("/")[-2:])


def begin_run() -> None:
    """A form's options reach the server before us, so a secret among them is redacted there."""
    context = FlowRunContext.get()
    if not (run := context.flow_run if context else None):
        return
    if (clean := credentials.scrub(run.parameters)) != run.parameters:
        with get_client(sync_client=True) as client:
            client.update_flow_run(run.id, parameters=clean)
    if run.deployment_id:
        tie_to_service(run)
