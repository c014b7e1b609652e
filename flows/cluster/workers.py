"""Running steps on the workers: their resources, and stopping them all together."""

import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import distributed
from prefect import State

from hloflow.flows.cluster import preflight, start
from hloflow.flows.cluster.step import P, R, Step, StoppedError, Work, perform_untracked, stop
from hloflow.flows.cluster.watch import KEPT, ClusterError, Needs, Watch
from hloflow.flows.declaration import short
from hloflow.spec.errors import DoesNotFitError, HloflowError
from hloflow.spec.options import Options
from hloflow.tasks.base.process import child
from hloflow.tasks.base.process.pending import Pending
from hloflow.tasks.steps.plan.projection import idle_child_bytes
from hloflow.tasks.steps.validate.devices import accelerators, choose_devices

_MOST_JOBS_AT_ONCE = 32


@dataclass
class Workers:
    client: Any
    watch: Watch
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
    held: Any = None
    """A future that keeps an adaptive cluster from giving up its last worker between steps."""
    # The runs of a batch share these two.
    halted: threading.Event = field(default_factory=threading.Event)
    futures: weakref.WeakValueDictionary[str, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def __post_init__(self) -> None:
        self.task_bytes: Mapping[str, int] = {}
        """The memory that each step's tasks take, once a plan has said."""
        self._devices: Mapping[str, int] = {}
        self._anchors: dict[int, Any] = {}
        self._settle: dict[str, Callable[[Any], None]] = {}
        self._begin()

    def _begin(self) -> None:
        """A failure stops the steps that were submitted before it, and no later ones."""
        self._run, self._pending = uuid.uuid4().hex, distributed.as_completed(loop=self.client.loop)
        self._needs: dict[str, Needs] = {}

    def run(self, step: Step[P, R], *arguments: P.args, **named: P.kwargs) -> R:
        return self.submit(step, *arguments, **named).result()

    def submit(self, step: Step[P, R], *arguments: P.args, **named: P.kwargs) -> Pending[R]:
        """Start a step. Waiting for its result raises any step's failure."""
        if self.halted.is_set():
            raise StoppedError
        keeps = step.keeps_child(*arguments) if step.keeps_child else None
        idle_bytes = idle_child_bytes(self.memory_limit, framework=self.more_jobs or keeps is None)
        call, label = functools.partial(step.function, *arguments, **named), step.label(*arguments)
        work = Work(self.topic, self._run, short(label), call, None if keeps else idle_bytes)
        needs = {start.MEMORY: self.task_bytes.get(step.name.split()[0], 0)}
        needs |= {start.PROCESSES: 1} if step.in_child else {}
        if step.target and (target := step.target(*arguments)) in self._devices:
            needs[target] = self._devices[target]  # All its worker's, so that it has them alone.
        how = {"key": f"{step.name}-{uuid.uuid4().hex}", "priority": step.priority}
        lane = step.lane(*arguments) if step.lane else None
        first = lane is not None and not self._anchors
        if first:
            self._anchor(0, resources={start.PROCESSES: 1})
        beside = None if lane is None else self._anchors.get(lane)
        if self.tracked:
            prefect = {"parameters": {"work": work}, "wait_for": [beside], "return_type": "state"}
            future = self.client.submit(step.task, **prefect, **how, resources=needs)
        else:
            future = self.client.submit(perform_untracked, work, beside, **how, resources=needs)
        if first:  # Reading takes one core, so another worker uses that time to import XLA.
            self._anchor(-1, "hloflow.runtime.xla", resources={start.PROCESSES: 1})
        pending = Pending[R](self._wait)
        self.futures[future.key], self._settle[future.key] = future, pending.settle
        self._needs[future.key] = tuple(needs.items())
        self._pending.add(future)
        return pending

    def _anchor(self, lane: int, *modules: str, **where: Any) -> None:
        """A mark on a worker, by default the least busy, whose child imports these meanwhile.

        Tasks beside it share what that child has imported and read. If the worker dies, the mark
        and its tasks move to another.
        """
        future = self.client.submit(
            child.preload, modules, key=f"anchor-{uuid.uuid4().hex}", **where
        )
        self._anchors[lane] = self.futures[future.key] = future

    def lanes(self) -> int:
        """How many workers there are. Those that have no lane yet are each given one."""
        addresses = sorted(self.client.nthreads())
        if len(addresses) > 2 and self._anchors.keys() == {0, -1}:
            ends = list(self._anchors.values())
            self.watch.during(lambda: self.client.gather(ends))
            taken = {holders[0] for holders in self.client.who_has(ends).values() if holders}
            for lane, address in enumerate(sorted(set(addresses) - taken), 1):
                self._anchor(lane, workers=[address], allow_other_workers=True)
                if lane < len(addresses) - 1:
                    self._anchors[lane - len(addresses)] = self._anchors[lane]
            # Dask never runs a loosely placed task again if no worker was alive when it was lost.
            marks = list(self._anchors.values())
            self.watch.during(lambda: self.client.gather(marks))
            freed: dict[str, list[str]] = {mark.key: [] for mark in marks}
            self.client.run_on_scheduler(
                lambda dask_scheduler: dask_scheduler.set_restrictions(freed)
            )
        return max(len(addresses), 1)

    def _wait(self) -> None:
        try:
            while not (self._pending.has_ready() or self._pending.is_empty()):
                self.watch.check(self._needs.values())
                with self._pending.thread_condition:
                    if not self._pending.has_ready():
                        self._pending.thread_condition.wait(0.1)
            future = next(self._pending)
            made = self.watch.during(future.result)
            made = made.result() if isinstance(made, State) else made
            future.release()  # Or Dask would run it again if its worker died.
            del self._needs[future.key]
            self._settle.pop(future.key)(made)
        except BaseException as error:
            self._stop()
            if isinstance(error, distributed.KilledWorker):
                raise self._lost_workers(error.task.rpartition("-")[0]) from None
            raise

    def _lost_workers(self, step: str) -> HloflowError:
        if self.local:
            return DoesNotFitError(
                f"workers kept dying in {step}, probably out of memory",
                f"Lower --workers and {KEPT}",
            )
        return ClusterError(
            f"one worker after another was lost during {step}",
            "The cluster's logs say whether they were preempted, ran out of time or were killed.",
            f"Once that is mended, {KEPT}",
        )

    @contextmanager
    def stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        """End the steps under way. DEST is cleaned up next, so none may still write to it."""
        with suppress(Exception):
            self.client.cancel(list(self._pending.futures))
            silent = self.watch.silent()
            asked = sorted(set(self.client.nthreads()) - set(silent)) if silent else None
            self.watch.during(lambda: self.client.run(stop, self._run, workers=asked))
        self._begin()

    def require_reach(self, sources: Sequence[str], dest: str | None) -> None:
        if not self.local:
            self.watch.during(lambda: preflight.require_reach(self.client, sources, dest))

    def find_devices(self, options: Options, needed: int) -> list[str]:
        """The job's accelerators that some worker has `needed` devices of."""
        targets = accelerators(options)
        ask = functools.partial(
            self.client.run, start.advertise_devices, targets, on_error="ignore"
        )
        answers = self.watch.during(ask).values() if targets else ()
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
