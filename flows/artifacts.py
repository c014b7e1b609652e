"""What a run shows in the Prefect UI: progress, artifacts, and the event of a failed validation."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import httpx
from prefect import artifacts
from prefect.events import emit_event
from prefect.settings import get_current_settings

from hloflow.flows.declaration import short
from hloflow.spec.errors import IntegrityError, ValidationError
from hloflow.spec.report import Report
from hloflow.spec.timeline import Tally, Timeline
from hloflow.tasks import markdown
from hloflow.tasks.process import progress

VALIDATION_FAILED = "hloflow.validation.failed"

_UPDATE_SECONDS = 2.0


def watched() -> bool:
    """False on a temporary server, which takes no logs either, since nobody can look."""
    return get_current_settings().logging.to_api.enabled


def artifact(key: str, about: str, render: Callable[..., str], *subject: Any) -> None:
    if watched():
        description = f"{key.capitalize()} of {markdown.text(short(about))}"
        with suppress(httpx.HTTPError):  # A server's bad minute mustn't cost a conversion.
            artifacts.create_markdown_artifact(render(*subject), key=key, description=description)


def dashboard(link: str) -> None:
    if watched():
        with suppress(httpx.HTTPError):
            artifacts.create_link_artifact(
                link, "Dask dashboard", key="dask-dashboard", description="The run's cluster"
            )


@contextmanager
def failed_validation(bundle: str, source: str | None) -> Iterator[None]:
    """If validation fails in the block, show its table and emit the event."""
    try:
        yield
    except (ValidationError, IntegrityError) as error:
        if "comparisons" in error.details:
            artifact("validation", bundle, markdown.of_report, Report(**error.details))
        if watched():
            found = {key: error.details.get(key) for key in ("first_failure", "target")}
            emit_event(
                VALIDATION_FAILED,
                {
                    "prefect.resource.id": f"hloflow.bundle.{bundle}",
                    "prefect.resource.name": bundle,
                },
                payload={"bundle": bundle, "source": source, "error": str(error), **found},
            )
        raise


def _caption(step: str, tally: Tally) -> str:
    """A run's page lists its artifacts with their descriptions, and draws no bars there."""
    doing = f", {tally.doing}" if tally.doing and tally.done != tally.total else ""
    return markdown.text(f"{step}: {tally.count}{doing}")


@contextmanager
def progress_bars() -> Iterator[Timeline]:
    """A progress artifact for each step whose size is known.

    News comes on Dask's event loop, which mustn't wait for the server, so a thread posts it.
    """
    posted: dict[str, tuple[Any, str]] = {}
    leaving = threading.Event()

    def post(complete: bool = False) -> None:
        for step, tally in list(timeline.items()) if watched() else ():
            if not tally.total or tally.minor:
                continue
            now = replace(tally, done=tally.total) if complete else tally
            share, words = round(100 * now.done / tally.total, 1), _caption(step, now)
            identity, shown = posted.get(step, (None, None))
            with suppress(httpx.HTTPError):
                if identity is None:
                    identity = artifacts.create_progress_artifact(share, description=words)
                elif words != shown:
                    artifacts.update_progress_artifact(identity, share, description=words)
                posted[step] = identity, words

    def keep_posting() -> None:
        while not leaving.wait(_UPDATE_SECONDS):
            post()

    poster = threading.Thread(target=copy_context().run, args=[keep_posting], daemon=True)
    with progress.timed() as timeline:
        poster.start()
        try:
            yield timeline
        finally:
            leaving.set()
            poster.join()
    post(complete=True)
