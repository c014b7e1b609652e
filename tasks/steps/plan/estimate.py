"""How long a job takes on so many workers, by playing its proof through. Pure arithmetic.

The rates are measured ones, for one core with AVX2. `benchmarks/workers.py` checks them.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from hloflow.spec import dtypes
from hloflow.spec.generation import generates, long_steps
from hloflow.spec.signature import Record
from hloflow.spec.sizes import GIB
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Reference
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.plan.spans import THOROUGH_BYTES, Span, divide, span_bytes
from hloflow.tasks.steps.plan.wavefront import Part, Visit, Wavefront, many

_FLOPS = {"framework": 75e9, "f32": 75e9, "half": 50e9}
_SECONDS_A_GIB = {"copy": 1.5, "hash": 0.2, "short": 0.6, "token": 0.3}
_TASK_SECONDS, _COMPILE_SECONDS = 0.1, 0.6
_START_SECONDS, _TRACE_SECONDS = 8, 0.3
"""Before any weight is read: for the services, and for each stage. One core does most of that."""

_WORKERS = (1, 2, 4, 8, 16, 32, 64)
_NEARLY_BEST = 1.15


class Estimate(Record):
    seconds: float
    """On this machine."""
    by_workers: dict[int, float]
    """On so many machines like it."""
    workers_worth_having: int
    """More than these would save little."""


def simulate(spans: Sequence[Span], workers: int, seconds: Callable[[Part], float]) -> float:
    """How long a proof takes once the bundle is written, if each part takes its `seconds`."""
    wavefront, now, order = Wavefront(spans, workers), 0.0, itertools.count()
    ends: list[tuple[float, int, Visit]] = []
    while True:
        for visit in wavefront.start(bundle_is_written=True):
            end = now + _TASK_SECONDS + sum(map(seconds, visit.parts))
            heapq.heappush(ends, (end, next(order), visit))
        if not ends:
            return now
        now, _, ended = heapq.heappop(ends)
        wavefront.finish(ended)


def spans_of(plan: Plan, workers: int) -> tuple[Span, ...]:
    if not plan.validates or not isinstance(plan.reference, Reference):
        return ()
    size = span_bytes(plan.weight_bytes, many(workers))
    return divide(plan.programs.functions, Weights(plan.weights), plan.reference, size)


def _costs(plan: Plan, spans: Sequence[Span], staggered: bool) -> dict[Part, float]:
    """Seconds of one core."""
    functions, half = plan.programs.functions, bool(plan.programs.precision)
    main, weights, costs = plan.main, Weights(plan.weights), defaultdict[Part, float](float)
    thorough, cases = plan.weight_bytes <= THOROUGH_BYTES, 2 + bool(plan.job.options.inputs)
    shipped = cases if thorough or plan.programs.precision != "bfloat16" else cases - 1
    tokens = generates(functions) * (12 if thorough else 3) * shipped
    cache = {name for function in functions.values() for name in function.carried}
    steps, short = long_steps(functions), next(iter(main.inputs), None)
    # Each chunk's rows, as passes of the main function. Attention to a long cache isn't counted.
    late = sum(step.tokens / (short.shape[-1] or 1) for step in steps if short)
    late_cases = (2 + half) * len({step.slots for step in steps})
    tokens += (2 + (5 if half else 1)) * sum(step.tokens == 1 for step in steps)
    for index, span in enumerate(spans):
        flops, gib = 0.0, span.nbytes / GIB
        for stage in (main.stages[number] for number in span.stages):
            shapes = (spec.static_shape or () for spec in stage.outputs if spec.name not in cache)
            rows = max((math.prod(shape[:-1]) for shape in shapes if len(shape) < 4), default=1)
            for a in stage.weights.values():
                elements = weights.bytes_of([a]) * 8 / dtypes.named(weights[a.name].dtype).bits
                flops += 2 * rows * elements
        theirs, wide = flops / _FLOPS["framework"], flops / _FLOPS["f32"]
        ours = flops / _FLOPS["half"] if half else wide
        shorts = (bool(main.lengths) + late_cases) * gib * _SECONDS_A_GIB["short"]
        native = Part("native" if staggered else "truth", span.leg)
        costs[Part("weights", span.leg)] += gib * _SECONDS_A_GIB["hash"]
        costs[Part("truth", span.leg)] += cases * theirs
        costs[native] += half * shipped * theirs + shorts
        in_f32 = (cases + late * (1 + thorough)) * wide
        costs[Part("alone", index)] = in_f32 + half * shipped * (ours + wide)
        decoding = tokens * gib * _SECONDS_A_GIB["token"]
        costs[Part("chain", index)] = (shipped + late) * ours + decoding
    return costs


def writing_seconds(plan: Plan) -> float:
    """Of one core, to stream and compile."""
    copying = plan.weight_bytes / GIB * _SECONDS_A_GIB["copy"]
    return copying + len(plan.compile_jobs) * _COMPILE_SECONDS


def estimate(plan: Plan, cores: int) -> Estimate:
    start = _START_SECONDS + _TRACE_SECONDS * len(plan.main.stages)
    writing, times = writing_seconds(plan), {}
    for workers in _WORKERS:
        spans = spans_of(plan, workers)
        costs = _costs(plan, spans, Wavefront(spans, workers).staggered)
        written = writing / cores / min(workers, len(plan.shards) + len(plan.compile_jobs) or 1)
        proof = simulate(spans, workers, lambda part: costs.get(part, 0) / cores)  # noqa: B023
        times[workers] = round(start + written + proof, 1)
    worth = next(n for n in _WORKERS if times[n] <= _NEARLY_BEST * min(times.values()))
    # This machine's workers share its cores, so it is as fast as one that has them all.
    return Estimate(seconds=times[1], by_workers=times, workers_worth_having=worth)
