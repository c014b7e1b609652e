"""The one evaluator. It runs a bundle's stages, a reference's pieces, and a function op by op."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from hloflow.spec.dataflow import Call, Callee, Dataflow, Keys, Loop
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.wiring import Operand

Value = Any
"""An array, a device's buffer, an `Operand` for a weight that is unread, or None if unknown."""


@dataclass
class Run:
    """One set of inputs on its way through a function."""

    inputs: Arrays
    wide: bool = False
    """Whether it is computed in f32."""
    probes: Collection[str] = ()
    found: Arrays = field(default_factory=dict)
    """The values of those `probes` that it has passed."""
    values: dict[Hashable, Value] = field(default_factory=dict)
    results: list[Value] = field(default_factory=list)


Caller = Callable[[Call[Callee], Run, list[Value]], Sequence[Value]]
"""Gives a step's results for its arguments, and reads the weights among them."""


Order = Iterable[tuple[int, Sequence[Run]]]
"""Steps by number, and the runs that take each."""

Place = list[int]
"""A step's number; and inside a loop, the iteration and the place in its body."""


def evaluate(
    dataflow: Dataflow[Callee],
    arguments: Sequence[Operand],
    runs: Sequence[Run],
    read: Callable[[Operand], Array],
    call: Caller[Callee],
    order: Order | None = None,
    *,
    start: Place | None = None,
    enough: Callable[[], bool] = lambda: False,
) -> Place | None:
    """Fill in each run's `results`, or give the place to `start` from again once it is `enough`.

    All the runs take a step together, so that its weights are read once, unless `order` says
    otherwise. A run that goes on from where it stopped must bring the `values` that it had there.
    """
    for run in runs:
        given = (a if a.kind == "weight" else run.inputs.get(a.name) for a in arguments)
        run.values = dict(zip(dataflow.arguments, given, strict=True)) | run.values
    evaluation = _Evaluation(read, call, enough)
    if place := evaluation.block(dataflow, runs, "", start or [0], order):
        return place
    for run in runs:
        run.results = [evaluation.read(run.values.get(key)) for key in dataflow.results]
    return None


@dataclass(frozen=True)
class _Evaluation(Generic[Callee]):
    read_weight: Callable[[Operand], Array]
    call: Caller[Callee]
    enough: Callable[[], bool]

    def read(self, value: Value) -> Value:
        return self.read_weight(value) if isinstance(value, Operand) else value

    def block(
        self,
        block: Dataflow[Callee],
        runs: Sequence[Run],
        prefix: str,
        start: Place,
        order: Order | None = None,
    ) -> Place | None:
        (first, *inside), every = start, range(start[0], len(block.steps))
        for number, together in ((n, runs) for n in every) if order is None else order:
            step = block.steps[number]
            if isinstance(step, Call) and self.enough():
                return [number]
            within = inside if number == first else []
            if isinstance(step, Loop) and (place := self._loop(step, together, prefix, within)):
                return [number, *place]
            for run in together:
                if not isinstance(step, Loop):
                    taken: list[Value] = [run.values.get(key) for key in step.inputs]
                    run.values.update(zip(step.outputs, self.call(step, run, taken), strict=True))
                self._record(run, step.outputs if run.probes else (), block.labels, prefix)
                for key in block.releases[number]:
                    run.values.pop(key, None)
        return None

    def _record(self, run: Run, made: Keys, labels: Mapping[Hashable, str], prefix: str) -> None:
        for key in labels.keys() & made:
            if (name := prefix + labels[key]) in run.probes and run.values[key] is not None:
                run.found[name] = self.read(run.values[key])

    def _loop(
        self, loop: Loop[Callee], runs: Sequence[Run], prefix: str, start: Place
    ) -> Place | None:
        def assign(targets: Keys, sources: Keys) -> None:
            for run in runs:
                run.values.update(
                    zip(targets, [run.values.get(key) for key in sources], strict=True)
                )

        (iteration, *inside), carried = start or [0], loop.inputs[: len(loop.outputs)]
        while True:
            if not inside:
                assign(loop.condition.arguments, carried)
                replace(self, enough=lambda: False).block(loop.condition, runs, "", [0])
                # The trip count is a constant, so it is the same for every run.
                if not self.read(runs[0].values[loop.condition.results[0]]):
                    assign(loop.outputs, carried)
                    return None
                assign(loop.body.arguments, carried)
            trip = f"{prefix}{loop.probe}.{iteration}."
            if place := self.block(loop.body, runs, trip, inside or [0]):
                return [iteration, *place]
            carried, iteration, inside = loop.body.results, iteration + 1, []
