"""A run's one result. It starts with the verdict, and is its first artifact and last log line."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar, cast

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed

from hloflow.flows import artifacts
from hloflow.flows.cluster.step import StoppedError
from hloflow.flows.declaration import begin_run
from hloflow.spec.credentials import redact
from hloflow.spec.errors import HloflowError, first_line
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.folder import NEXT
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.fs import files

R = TypeVar("R")


@dataclass(frozen=True)
class Result:
    line: str
    """Plain text."""
    report: str | None = None
    """Where report.html lies."""
    detail: str = ""
    """Markdown that follows the line."""


_last_lines: dict[str, str] = {}
"""By the id of their run."""


def _reword(record: logging.LogRecord) -> bool:
    """Prefect's last line for a run gives its state, which is still Running if it was cancelled."""
    run = getattr(record, "flow_run_id", "")
    if run in _last_lines and str(record.msg).startswith("Finished in state"):
        record.msg, record.args = _last_lines.pop(run), None
    elif run in _last_lines and record.exc_info and isinstance(record.exc_info[1], HloflowError):
        record.msg, record.args, record.exc_info = str(record.exc_info[1]), None, None
    return True


logging.getLogger("prefect.flow_runs").addFilter(_reword)


def concluded(
    own: Flow[..., R],
    work: Callable[[], R],
    passed: Callable[[R], Result],
    failed: Callable[[BaseException], Result],
) -> R:
    """Do a flow's work and report its result, however it ends. The flow returns what this does."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow and context.flow.fn is own.fn):
        return work()  # It is a part of another run.
    run = context.flow_run

    def tell(result: Result) -> str:
        artifacts.result(result.line, result.report, result.detail)
        line = f"{result.line}. Report: {result.report}" if result.report else result.line
        _last_lines[str(run.id)] = line = redact(line)
        return line

    with artifacts.of_attempt(run):
        try:
            begin_run()
            made = work()
        except StoppedError as stop:  # Its batch was stopped.
            return cast(R, Cancelled(message=tell(failed(stop))))
        except BaseException as error:
            if artifacts.watched():  # Finding out what is left may mean reading a store.
                tell(failed(error))
            raise
        return cast(R, Completed(message=tell(passed(made)), data=made))  # Prefect unwraps it.


def unfinished(error: BaseException, *facts: str) -> str:
    """The line of a run that ended with this error, or with a signal."""
    if isinstance(error, StoppedError) or not isinstance(error, Exception):
        return f"Stopped: {'; '.join(facts) or 'the run had not finished'}"
    return f"Failed: {'; '.join([first_line(error), *facts])}"


def state_of(dest: str, since: datetime) -> tuple[str, bool]:
    """What DEST holds, and whether that was published `since`.

    It is read from DEST, since a run may be stopped between any two of its steps.
    """
    try:
        if is_bundle(files.join(dest, NEXT)):
            return f"the next run moves the finished bundle into place at {dest}", False
        if not is_bundle(dest):
            return f"nothing was published at {dest}", False
        run = Bundle.open(dest).manifest.run
        new = bool(run and run.finished >= since)
        names = ledger.beside(dest).names_of(ledger.split(dest)[1])
    except HloflowError:
        return f"{dest} can't be read", False
    state = f"{dest} is published" if new else f"{dest} keeps its earlier bundle"
    return "; ".join([state, *(f"{name} points to it" for name in names)]), new
