"""Running steps on the workers: their resources, and stopping them all together."""

import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import distributed
from prefect import State

from hloflow.flows.cluster import preflight, start
from hloflow.flows.cluster.step import P, R, Step, StoppedError, Work, perform_untracked, stop
from hloflow.flows.declaration import short
from hloflow.spec.errors import DoesNotFitError
from hloflow.spec.options import Options
from hloflow.tasks.plan.projection import idle_child_bytes
from hloflow.tasks.process import child
from hloflow.tasks.validate.devices import accelerators, choose_devices

_MOST_JOBS_AT_ONCE = 32


@dataclass
class Workers:
    client: Any
    topic: str
    """Where their progress goes."""
    memory_limit: int
    """Of the largest worker."""
    local: bool
    """Whether we started them on this machine."""
    tracked: bool
    """Whether they reach the Prefect server, so that each task is a run there."""
    more_jobs: bool = True
    """Whether other jobs may follow, and find a use for the frameworks that this one imported."""
    # The runs of a batch share these two.
    halted: threading.Event = field(default_factory=threading.Event)
    futures: weakref.WeakValueDictionary[str, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def __post_init__(self) -> None:
        self.task_bytes: Mapping[str, int] = {}
        """The memory that each step's tasks take, once a plan has said."""
        self._devices: Mapping[str, int] = {}
        self._anchors: dict[str | None, Any] = {}
        self._results: dict[str, Any] = {}
        self._begin()

    def _begin(self) -> None:
        """A failure stops the steps that were submitted before it, and no later ones."""
        self._run, self._pending = uuid.uuid4().hex, distributed.as_completed(loop=self.client.loop)

    def run(self, step: Step[P, R], *arguments: P.args, **named: P.kwargs) -> R:
        return self.submit(step, *arguments, **named)()

    def submit(self, step: Step[P, R], *arguments: P.args, **named: P.kwargs) -> Callable[[], R]:
        """Start a step. What this returns waits for its result, or raises any step's failure."""
        if self.halted.is_set():
            raise StoppedError
        framework = self.more_jobs or not step.last_use_of_framework
        call = functools.partial(step.function, *arguments, **named)
        idle_bytes = idle_child_bytes(self.memory_limit, framework=framework)
        work = Work(self.topic, self._run, short(step.label(*arguments)), call, idle_bytes)
        needs = {start.MEMORY: self.task_bytes.get(step.name.split()[0], 0)}
        needs |= {start.PROCESSES: 1} if step.in_child else {}
        if step.target and (target := step.target(*arguments)) in self._devices:
            needs[target] = self._devices[target]  # All its worker's, so that it has them alone.
        how = {"key": f"{step.name}-{uuid.uuid4().hex}", "priority": step.priority}
        first = step.beside and not self._anchors
        if first:
            self._anchor("source")
        beside = self._anchors.get(step.beside)
        if self.tracked:
            prefect = {"parameters": {"work": work}, "wait_for": [beside], "return_type": "state"}
            future = self.client.submit(step.task, **prefect, **how, resources=needs)
        else:
            future = self.client.submit(perform_untracked, work, beside, **how, resources=needs)
        if first:  # Reading takes one core, so another worker uses that time to import XLA.
            self._anchor("xla", "hloflow.runtime.xla")
        self.futures[future.key] = future
        self._pending.add(future)
        return functools.partial(self._result, future.key)

    def _anchor(self, name: str, *modules: str) -> None:
        """A mark on the least busy worker, whose child imports these modules meanwhile.

        Tasks beside it share what that child has imported, which takes seconds to repeat.
        """
        key, resources = f"anchor-{uuid.uuid4().hex}", {start.PROCESSES: 1}
        future = self.client.submit(child.preload, modules, key=key, resources=resources)
        self._anchors[name] = self.futures[key] = future

    def _result(self, key: str) -> Any:
        try:
            while key not in self._results:
                future = next(self._pending)
                made = future.result()
                self._results[future.key] = made.result() if isinstance(made, State) else made
                future.release()  # Or Dask would run it again if its worker died.
        except BaseException as error:
            # DEST is cleaned up next, so nothing may still be writing to it.
            with suppress(Exception):
                self.client.cancel(list(self._pending.futures))
                self.client.run(stop, self._run)
            self._begin()
            if isinstance(error, distributed.KilledWorker):
                step = error.task.rpartition("-")[0]
                raise DoesNotFitError(
                    f"workers kept dying in {step}, probably out of memory",
                    "Lower --workers and run the same command again; finished work is kept.",
                ) from None
            raise
        return self._results[key]

    def require_reach(self, sources: Sequence[str], dest: str | None) -> None:
        if not self.local:
            preflight.require_reach(self.client, sources, dest)

    def find_devices(self, options: Options, needed: int) -> list[str]:
        """The job's accelerators that some worker has `needed` devices of."""
        targets, ask = accelerators(options), start.advertise_devices
        answers = self.client.run(ask, targets, on_error="ignore").values() if targets else ()
        offered = {t.name: max((each[t.name] for each in answers), default=0) for t in targets}
        self._devices = choose_devices(options, needed, offered)
        return list(self._devices)

    def halt(self) -> None:
        """From another thread, make every run on this connection stop its tasks and raise."""
        self.halted.set()
        self.client.cancel(list(self.futures.values()))

    def jobs_at_once(self) -> int:
        """Enough that workers have tasks while other jobs talk to Prefect or publish."""
        return min(sum(self.client.nthreads().values()) + 1, _MOST_JOBS_AT_ONCE)
