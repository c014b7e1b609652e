"""What a run shows in the Prefect UI: progress, artifacts, and the event of a failed validation."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

import httpx
from prefect import artifacts
from prefect.events import emit_event
from prefect.settings import get_current_settings

from hloflow.flows.declaration import short
from hloflow.spec.errors import IntegrityError, ValidationError
from hloflow.spec.report import Report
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


class _Bars:
    """News comes on Dask's event loop, which mustn't wait for the server, so a thread posts it."""

    def __init__(self) -> None:
        self._totals: dict[str, int] = {}
        self._done: Counter[str] = Counter()
        self._posted: dict[str, tuple[Any, float]] = {}

    def note(self, news: progress.Progress) -> None:
        if news.total:
            self._totals[news.step] = news.total
        self._done[news.step] += news.advance

    def post(self, complete: bool = False) -> None:
        for step, total in list(self._totals.items()):
            share = 100.0 if complete else round(min(100 * self._done[step] / total, 100), 1)
            identity, shown = self._posted.get(step, (None, None))
            with suppress(httpx.HTTPError):
                if identity is None:
                    identity = artifacts.create_progress_artifact(share, description=step)
                elif share != shown:
                    artifacts.update_progress_artifact(identity, share, description=step)
                self._posted[step] = identity, share


@contextmanager
def progress_bars() -> Iterator[None]:
    """A progress artifact for each step whose size is known."""
    if not watched():
        yield
        return
    bars, outer, leaving = _Bars(), progress.current_listener(), threading.Event()

    def listen(news: progress.Progress) -> None:
        bars.note(news)
        outer(news)

    def keep_posting() -> None:
        while not leaving.wait(_UPDATE_SECONDS):
            bars.post()

    poster = threading.Thread(target=copy_context().run, args=[keep_posting], daemon=True)
    poster.start()
    try:
        with progress.listening(listen):
            yield
    finally:
        leaving.set()
        poster.join()
    bars.post(complete=True)
