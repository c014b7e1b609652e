"""What a run shows in the Prefect UI: progress, artifacts, and events for automations."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import Any
from uuid import UUID

import httpx
from prefect import artifacts, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.settings import get_current_settings

from hloflow.flows.declaration import short
from hloflow.spec.errors import IntegrityError, ValidationError
from hloflow.spec.report import Report
from hloflow.spec.series import Promotion
from hloflow.spec.timeline import Tally, Timeline
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations import markdown

VALIDATION_FAILED = "hloflow.validation.failed"
PROMOTED, PROMOTION_REFUSED = "hloflow.promotion.succeeded", "hloflow.promotion.refused"

_UPDATE_SECONDS = 2.0
"""Between two updates of progress, of all the runs in this process. Prefect Cloud limits calls."""

_turns, _last_turn = threading.Lock(), 0.0

_posted: ContextVar[dict[str, UUID] | None] = ContextVar("artifacts", default=None)


def watched() -> bool:
    """False on a temporary server, which takes no logs either, since nobody can look."""
    return get_current_settings().logging.to_api.enabled


def _create(make: Callable[..., Any], *given: Any, first: bool = False, **named: Any) -> UUID:
    """A run's page sorts its artifacts by their random ids, highest first.

    So in a run that has a result, each is made again until its id lies in the right half.
    """
    while True:
        made: UUID = make(*given, **named)
        if _posted.get() is None or bool(made.int >> 127) == first:
            return made
        with get_client(sync_client=True) as client:
            client.delete_artifact(made)


def artifact(key: str, about: str, render: Callable[..., str], *subject: Any) -> None:
    if watched():
        description = f"{key.capitalize()} of {markdown.text(short(about))}"
        with suppress(httpx.HTTPError):  # A server error must not fail a conversion.
            given = render(*subject), key, description
            made = _create(artifacts.create_markdown_artifact, *given)
            if (posted := _posted.get()) is not None:
                posted[key] = made


def run_id() -> str | None:
    context = FlowRunContext.get()
    return str(context.flow_run.id) if context and context.flow_run and watched() else None


@contextmanager
def of_attempt(run: FlowRun) -> Iterator[None]:
    """A run that is retried shows only the artifacts of its last attempt."""
    if run.run_count > 1 and watched():
        its = FlowRunFilter(id=FlowRunFilterId(any_=[run.id]))
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            while earlier := client.read_artifacts(flow_run_filter=its):
                for each in earlier:
                    client.delete_artifact(each.id)
    token = _posted.set({})
    try:
        yield
    finally:
        _posted.reset(token)


def result(line: str, report: str | None, detail: str) -> None:
    """The run's first artifact. `report` is where report.html lies."""
    if watched():
        checks = (_posted.get() or {}).get("validation") if not detail else None
        page = f"../../artifacts/artifact/{checks}" if checks else None
        words = f"{markdown.of_result(line, report, page)}\n\n{detail}".rstrip()
        with suppress(httpx.HTTPError):
            given = words, "result", markdown.text(line)
            _create(artifacts.create_markdown_artifact, *given, first=True)


def _emit(event: str, bundle: str, payload: dict[str, Any]) -> None:
    if watched():
        resource = {"id": f"hloflow.bundle.{bundle}", "name": bundle}
        labels = {f"prefect.resource.{key}": value for key, value in resource.items()}
        emit_event(event, labels, payload={**payload, "bundle": bundle})


def promotions(decided: Iterable[Promotion], *, fresh: bool) -> None:
    """Emit the events. One for a bundle that was passed over is emitted only if it is `fresh`."""
    for each in decided:
        if each.status in ("promoted", "refused") or (each.status == "older" and fresh):
            event = PROMOTED if each.status == "promoted" else PROMOTION_REFUSED
            _emit(event, each.bundle, {**each.model_dump(mode="json"), "message": str(each)})


def dashboard(link: str) -> None:
    if watched():
        with suppress(httpx.HTTPError):
            named = {"key": "dask-dashboard", "description": "The run's cluster"}
            _create(artifacts.create_link_artifact, link, "Dask dashboard", first=False, **named)


@contextmanager
def failed_validation(bundle: str, source: str | None) -> Iterator[None]:
    """If validation fails in the block, show its table and emit the event."""
    try:
        yield
    except (ValidationError, IntegrityError) as error:
        if "comparisons" in error.details:
            artifact("validation", bundle, markdown.of_report, Report(**error.details))
        found = {key: error.details.get(key) for key in ("first_failure", "target")}
        _emit(VALIDATION_FAILED, bundle, {"source": source, "error": str(error), **found})
        raise


def _caption(step: str, tally: Tally) -> str:
    """A run's page lists its artifacts with their descriptions, and draws no bars there."""
    doing = f", {tally.doing}" if tally.doing and tally.done != tally.total else ""
    return markdown.text(f"{step}: {tally.count}{doing}")


def _seconds_to_turn() -> float:
    """Reserve the next time at which an update may be sent, and give the wait until then."""
    global _last_turn
    with _turns:
        now = time.monotonic()
        _last_turn = max(_last_turn, now) + _UPDATE_SECONDS
        return _last_turn - now


@contextmanager
def progress_bars() -> Iterator[Timeline]:
    """A progress artifact for each step whose size is known.

    Progress arrives on Dask's event loop, which must not wait for the server, so a thread posts it.
    """
    posted: dict[str, tuple[Any, str]] = {}
    """The step that was updated longest ago comes first."""
    leaving = threading.Event()

    def sized() -> dict[str, Tally]:
        return {s: each for s, each in list(timeline.items()) if each.total and not each.minor}

    def post(step: str, tally: Tally) -> None:
        share, words = round(100 * tally.done / (tally.total or 1), 1), _caption(step, tally)
        identity, shown = posted.get(step, (None, None))
        with suppress(httpx.HTTPError):
            if identity is None:
                identity = _create(artifacts.create_progress_artifact, share, description=words)
            elif words != shown:
                artifacts.update_progress_artifact(identity, share, description=words)
            posted.pop(step, None)
            posted[step] = identity, words

    def keep_posting() -> None:
        while not leaving.wait(_seconds_to_turn()):
            steps = sized()
            new = [step for step in steps if step not in posted]
            changed = [s for s in posted if s in steps and posted[s][1] != _caption(s, steps[s])]
            for step in [*new, *changed][:1]:
                post(step, steps[step])

    poster = threading.Thread(target=copy_context().run, args=[keep_posting], daemon=True)
    with progress.timed() as timeline:
        if not watched():
            yield timeline
            return
        poster.start()
        try:
            yield timeline
        finally:
            leaving.set()
            poster.join()
    for step, tally in sized().items():
        if step in posted:
            post(step, replace(tally, done=tally.total or 0))
