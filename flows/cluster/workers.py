"""Running steps on the workers: their resources, and stopping them all together."""

import functools
import threading
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic

import distributed

from hloflow.flows.cluster import preflight, start
from hloflow.flows.cluster.step import (
    Closed,
    P,
    R,
    Step,
    StoppedError,
    Work,
    perform_untracked,
    share,
    stop,
)
from hloflow.flows.cluster.watch import KEPT, ClusterError, Needs, Watch
from hloflow.flows.declaration import short
from hloflow.spec.errors import DoesNotFitError, HloflowError
from hloflow.spec.options import Options
from hloflow.tasks.base.process import child
from hloflow.tasks.steps.plan.projection import idle_child_bytes
from hloflow.tasks.steps.validate.devices import accelerators, choose_devices

_MOST_JOBS_AT_ONCE = 32


class Started(Generic[R]):
    """Dask's future of a step, with the type of its result."""

    def __init__(self, future: Any) -> None:
        self.future = future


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
        self._begin()

    def _begin(self) -> None:
        """A failure stops the steps that were submitted before it, and no later ones."""
        self._run, self._pending = uuid.uuid4().hex, distributed.as_completed(loop=self.client.loop)
        self._needs: dict[str, Needs] = {}
        self._read: Any = None
        """The future of the step that read the source. Dask runs what depends on it beside it."""

    def run(self, step: Step[P, R], *arguments: P.args, **named: P.kwargs) -> R:
        return self.results([self.submit(step, *arguments, **named)])[0]

    def submit(self, step: Step[P, R], *arguments: P.args, **named: P.kwargs) -> Started[R]:
        return self.submit_after((), step, *arguments, **named)

    def submit_after(
        self, needs: Sequence[Started[Any]], step: Step[..., R], *arguments: Any, **named: Any
    ) -> Started[R]:
        """Start a step once others have ended. Their results are its last arguments."""
        if self.halted.is_set():
            raise StoppedError
        keeps = step.keeps_child(*arguments) if step.keeps_child else None
        idle_bytes = idle_child_bytes(self.memory_limit, framework=self.more_jobs or keeps is None)
        call, label = functools.partial(step.function, *arguments, **named), step.label(*arguments)
        work = Work(self.topic, self._run, short(label), call, None if keeps else idle_bytes)
        resources = {start.MEMORY: self.task_bytes.get(step.name.split()[0], 0)}
        resources |= {start.PROCESSES: 1} if step.in_child else {}
        if step.target and (target := step.target(*arguments)) in self._devices:
            resources[target] = self._devices[
                target
            ]  # All its worker's, so that it has them alone.
        how = {"key": _key(step.name), "priority": step.priority, "resources": resources}
        near = self._read if step.on_source else None
        given = {"work": work, "given": [each.future for each in needs], "near": near}
        if self.tracked:
            future = self.client.submit(step.task, parameters=given, **how)
        else:
            future = self.client.submit(perform_untracked, **given, **how)
        if step.on_source and not self._read:
            self._read = future  # Reading takes one core, so another worker imports XLA meanwhile.
            importing = child.preload, ["hloflow.runtime.xla"]
            idle = {"key": _key("import"), "priority": -1, "resources": {start.PROCESSES: 1}}
            distributed.fire_and_forget(self.client.submit(*importing, **idle))
        self.futures[future.key], self._needs[future.key] = future, tuple(resources.items())
        self._pending.add(future)
        return Started(future)

    def share(self, value: R, *, on_source: bool) -> Started[R]:
        """A large argument of many steps."""
        near = self._read if on_source else None
        future = self.client.submit(share, Closed(value), near, key=_key("share"), priority=9)
        self.futures[future.key] = future
        return Started(future)

    def results(self, started: Sequence[Started[R]]) -> list[R]:
        """Wait for these steps. Any step's failure is raised as soon as it is known."""
        waiting, found = {each.future.key: each.future for each in started}, {}
        try:
            while waiting:
                for future in (future for future in list(waiting.values()) if future.done()):
                    found[future.key] = self.watch.during(waiting.pop(future.key).result).value
                    self._needs.pop(future.key, None)
                    if future is not self._read:
                        future.release()  # Or Dask would run it again if its worker died.
                self._wait(bool(waiting))
        except BaseException as error:
            self._stop()
            if isinstance(error, distributed.KilledWorker):
                raise self._lost_workers(error.task.rpartition("-")[0]) from None
            raise
        return [found[each.future.key] for each in started]

    def _wait(self, for_more: bool) -> None:
        """Take note of the steps that have ended, after a moment's wait if there are none."""
        if for_more:
            self.watch.check(self._needs.values())
            with self._pending.thread_condition:
                if not self._pending.has_ready():
                    self._pending.thread_condition.wait(0.1)
        for future in self._pending.next_batch(block=False):
            is_ours = self._needs.pop(future.key, None) is not None  # Its result is still unread.
            if is_ours and future.status in ("error", "cancelled"):
                self.watch.during(future.result)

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


def _key(name: str) -> str:
    return f"{name}-{uuid.uuid4().hex}"
