"""Waiting on a cluster: saying what it lacks, and giving up if that doesn't come."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

import dask
from dask.utils import parse_timedelta
from distributed.scheduler import NoValidWorkerError, NoWorkerError

from hloflow.flows.cluster.start import MEMORY, PROCESSES
from hloflow.spec.errors import HloflowError
from hloflow.spec.options import Options
from hloflow.spec.sizes import format_size
from hloflow.spec.timeline import News
from hloflow.tasks.base.process import progress

T = TypeVar("T")
Needs = tuple[tuple[str, int], ...]
"""A task's Dask resources, by name. With none, any worker will do."""

KEPT = "run the same command again; finished work is kept."

_EVERY_WORKER: Needs = (("every worker", 1),)
_PATIENCE_SECONDS = 300
_QUEUE_PATIENCE_SECONDS = 3600
_PATIENCE_SETTING = "distributed.scheduler.no-workers-timeout"
_LOOK_SECONDS = 2
_QUIET_SECONDS = 10
"""A worker that is starting takes about this long, which isn't worth a warning."""
_SILENT_SECONDS = 15
"""A worker sends a heartbeat at least every five seconds."""


class ClusterError(HloflowError):
    """The cluster failed and not the job, so the job's work is kept and no failure is recorded."""

    exit_code = 2

    def __init__(self, *lines: str) -> None:
        super().__init__(*lines, busy=True)


class Watch:
    """All the runs on one connection share it, so a batch waits once and not for each job."""

    def __init__(
        self, client: Any, options: Options, log: logging.Logger | logging.LoggerAdapter[Any]
    ) -> None:
        usual = _QUEUE_PATIENCE_SECONDS if options.cluster_class else _PATIENCE_SECONDS
        self._patience = parse_timedelta(dask.config.get(_PATIENCE_SETTING, None)) or usual
        self._client, self._address = client, client.scheduler.address
        self._log, self._tell = log, progress.current_listener()
        self._lock, self._looked = threading.RLock(), time.monotonic()
        self._workers: dict[str, Any] = {}
        self._heard: dict[str, float] = {}
        """By our clock, when each worker's last heartbeat was first seen."""
        self._answers = True
        self._lacking: dict[Needs, float] = {}
        """Since when no worker has offered this."""
        self._said: set[Needs] = set()

    def check(self, needs: Iterable[Needs] = ((),)) -> None:
        """Call this often while waiting for tasks that have these needs."""
        with self._lock:
            if self._is_lost():
                raise self._loss()
            if time.monotonic() - self._looked >= _LOOK_SECONDS:
                self._look()
            for each in set(needs) if self._offers(()) else [()]:
                if not self._offers(each):
                    self._lack(each, self._describe(each))

    def _lack(self, needs: Needs, what: str) -> None:
        waited = time.monotonic() - self._lacking.setdefault(needs, time.monotonic())
        if waited >= self._patience:
            raise self._giving_up(what)
        if needs not in self._said and waited >= min(_QUIET_SECONDS, self._patience / 2):
            self._said.add(needs)
            doing = f"waiting for {what}, for up to {_duration(self._patience)}"
            self._tell(News("cluster", doing=doing, minor=True))
            self._log.warning("The run is %s.", doing)

    def _lack_no_more(self, needs: Needs) -> None:
        with self._lock:
            self._lacking.pop(needs, None)
            if self._said == {needs}:
                self._tell(News("cluster", finished=True))
            self._said.discard(needs)

    def wait_for_a_worker(self) -> None:
        while not self._look():
            self.check()
            time.sleep(0.1)

    def during(self, call: Callable[[], T]) -> T:
        """Make a call to the workers. On its own it would wait for ever on one that is stopped."""
        answer: Future[T] = Future()

        def ask() -> None:
            try:
                answer.set_result(call())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=copy_context().run, args=[ask], daemon=True).start()
        while not wait([answer], timeout=0.1).done:
            with self._lock:
                self.check()
                if self._offers(()) and (silent := self.silent()):
                    self._lack(_EVERY_WORKER, f"the worker {silent[0]} to answer")
        if not self.silent():
            self._lack_no_more(_EVERY_WORKER)
        return answer.result()

    def silent(self) -> list[str]:
        """The workers that the scheduler lists, though their heartbeats have stopped."""
        with self._lock:
            return [a for a, at in self._heard.items() if self._looked - at > _SILENT_SECONDS]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Without its scheduler, Dask's client raises errors of many kinds."""
        try:
            yield
        except HloflowError:
            raise
        except (NoWorkerError, NoValidWorkerError):  # The scheduler's own timeout expired first.
            raise self._giving_up("a worker") from None
        except Exception as error:
            if isinstance(error, OSError):
                time.sleep(0.5)  # A call may fail just before the client notices why.
            dropped = isinstance(error, CancelledError) and "scheduler" in str(error)
            if dropped or self._is_lost():
                raise self._loss() from None
            raise

    def _look(self) -> set[str]:
        with self._lock:
            try:
                ask = self._client.scheduler.identity
                found = self._client.sync(ask, n_workers=-1, callback_timeout=5)["workers"]
                self._answers = True
            except (OSError, AttributeError):  # A client that is closed has no scheduler.
                found, self._answers = {}, False
            self._looked = now = time.monotonic()
            seen = {address: each["last_seen"] for address, each in self._workers.items()}
            self._heard = {
                address: self._heard[address] if each["last_seen"] == seen.get(address) else now
                for address, each in found.items()
            }
            self._workers = found
            for needs in list(filter(self._offers, self._lacking)):
                self._lack_no_more(needs)
            return set(found)

    def _offers(self, needs: Needs) -> bool:
        return any(
            all(each["resources"].get(name, 0) >= amount for name, amount in needs)
            for address, each in self._workers.items()
            if self._looked - self._heard[address] <= _SILENT_SECONDS
        )

    def _describe(self, needs: Needs) -> str:
        if not self._answers:
            return "the scheduler to answer"
        if not needs:
            return "a worker to answer" if self._workers else "a worker"
        if devices := [name for name, _ in needs if name not in (MEMORY, PROCESSES)]:
            return f"a worker that has {devices[0]}"
        memory = dict(needs).get(MEMORY)
        return f"a worker that has {format_size(memory)} for tasks" if memory else "a ready worker"

    def _is_lost(self) -> bool:
        stream = self._client.scheduler_comm
        return bool(self._client.status != "running" or stream is None or stream.closed())

    def _loss(self) -> ClusterError:
        return ClusterError(
            f"the connection to the Dask scheduler at {self._address} was lost",
            f"Start the scheduler if it has died, and {KEPT}",
        )

    def _giving_up(self, what: str) -> ClusterError:
        return ClusterError(
            f"gave up after waiting {_duration(self._patience)} for {what} at {self._address}",
            f"Check the cluster's workers, and {KEPT}",
            "To wait longer, set DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT, as in 2h.",
        )


def _duration(seconds: float) -> str:
    return f"{seconds / 60:g} minutes" if seconds >= 120 else f"{seconds:g} s"
