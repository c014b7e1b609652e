"""How long a job takes on so many workers, from validation's graph of tasks.

The rates are measured ones, for one core with AVX2. `benchmarks/workers.py` checks them.
"""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Callable

from hloflow.ir.rewrite.routing import chosen_shares
from hloflow.spec import dtypes
from hloflow.spec.generation import SHORT_TOKENS, generates, long_steps
from hloflow.spec.signature import Record
from hloflow.spec.sizes import GIB
from hloflow.spec.wiring import parts
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.steps.plan.coverage import WHOLE, Coverage
from hloflow.tasks.steps.plan.graph import Graph, Task, task_graph
from hloflow.tasks.steps.plan.plan import Plan

_FLOPS = {"framework": 75e9, "f32": 75e9, "half": 50e9}
_SECONDS_A_GIB = {"copy": 1.5, "hash": 0.2, "token": 0.3}
"""`token` is the least that any pass over the weights takes."""
_TASK_SECONDS, _COMPILE_SECONDS = 0.1, 0.6
_START_SECONDS, _TRACE_SECONDS = 8, 0.3
"""Before any weight is read: for the services, and for each stage. One core does most of that."""

_WORKERS = (1, 2, 4, 8, 16, 32, 64)
_NEARLY_BEST, _WORKER_SECONDS = 1.15, 3
"""More workers must save that share of the time, and more than it takes to start them."""


class Estimate(Record):
    seconds: float
    """On this machine."""
    by_workers: dict[int, float]
    """On so many machines like it."""
    workers_worth_having: int
    """More than these would save little."""


def simulate(graph: Graph, workers: int, seconds: Callable[[Task], float]) -> float:
    """How long the graph takes if a free worker always starts the first task that is ready."""
    waiting, done, now = dict(graph), set[Task](), 0.0
    ends: list[tuple[float, Task]] = []
    while waiting or ends:
        ready = [task for task, needs in waiting.items() if done.issuperset(needs)]
        ready.sort(key=lambda task: task.kind == "stages")  # Others wait for the rest.
        for task in ready[: workers - len(ends)]:
            heapq.heappush(ends, (now + _TASK_SECONDS + seconds(task), task))
            del waiting[task]
        now, ended = heapq.heappop(ends)
        done.add(ended)
    return now


def _costs(plan: Plan, coverage: Coverage) -> dict[Task, float]:
    """Seconds of one core. Attention to a long cache isn't counted."""
    half, weights = bool(plan.programs.precision), Weights(plan.weights)
    costs = defaultdict[Task, float](float)
    shares = functools.cache(lambda program: chosen_shares(plan.programs.portable[program]))
    for number, route in enumerate(coverage.routes):
        source, shipped_source, logic, alone, chain = _passes(plan, coverage, number)
        state = {name for function in route.functions.values() for name in function.carried}
        for index, span in enumerate(route.spans):
            least, stages = span.nbytes / GIB * _SECONDS_A_GIB["token"], route.main.stages
            flops = dict.fromkeys((False, True), 0.0)
            for stage in (stages[n] for n in span.stages):
                shapes = (s.static_shape or () for s in stage.outputs if s.name not in state)
                rows = max((math.prod(shape[:-1]) for shape in shapes if len(shape) < 4), default=1)
                for at, a in stage.weights.items():
                    bits = dtypes.named(weights[a.names[0]].dtype).bits
                    elements = weights.bytes_of([a]) * 8 / bits * shares(stage.program).get(at, 1)
                    flops[stage.name in coverage.repeated] += 2 * rows * elements

            def seconds(
                passes: list[float],
                rate: str,
                own: float = sum(flops.values()),
                least: float = least,
            ) -> float:
                return sum(max(share * own / _FLOPS[rate], least) for share in passes) if own else 0

            ours, hashing = "half" if half else "f32", span.nbytes / GIB * _SECONDS_A_GIB["hash"]
            theirs = seconds(source + half * shipped_source, "framework")
            costs[Task("reference", number, span.leg)] += theirs + hashing
            again = half * (
                seconds(alone, ours, flops[False]) + seconds(alone, "f32", flops[False])
            )
            costs[Task("stages", number, index)] = seconds(logic, "f32") + again
            costs[Task("chain", number, index)] = seconds(chain, ours)
    return costs


def _passes(plan: Plan, coverage: Coverage, route: int) -> tuple[list[float], ...]:
    """A route's passes, each as a share of the main function's tokens.

    They are the source's in f32 and as it ships, and then the bundle's: each stage in f32, each
    stage as it ships, and end to end.
    """
    whole, own = coverage.routes[WHOLE], [1.0] * bool(plan.job.options.inputs)
    functions = whole.functions
    tokens = next((spec.shape[-1] or 1 for spec in whole.main.inputs if spec.shape), 1)
    if route != coverage.deep:
        own += [1.0, 1.0] if plan.programs.precision == "float16" else [1.0] * (not coverage.short)
        short = [min(SHORT_TOKENS / tokens, 1)] if coverage.short else []
        ours = (
            [functions[coverage.short].sizes.get("tokens", tokens) / tokens]
            if coverage.short
            else []
        )
        return own + short, own + short, own + ours, own, own + ours
    every, steps = [1.0, 1.0, *own], [step.tokens / tokens for step in long_steps(functions)]
    shipped = every[1:] if coverage.repeated and not route else every
    late = [SHORT_TOKENS / tokens] * len({step.slots for step in long_steps(functions)})
    decoded = [0.0] * len(every) * generates(functions)
    return (
        every + 2 * late,
        shipped + late,
        every + 2 * (steps + decoded),
        shipped,
        shipped + steps + 12 * decoded,
    )


def writing_seconds(plan: Plan) -> float:
    """Of one core, to stream and compile."""
    copying = plan.weight_bytes / GIB * _SECONDS_A_GIB["copy"]
    return copying + len(plan.compile_jobs) * _COMPILE_SECONDS


def estimate(plan: Plan, cores: int) -> Estimate:
    count, writing, times = len(parts(plan.programs.functions)), writing_seconds(plan), {}
    start = _START_SECONDS + _TRACE_SECONDS * len(plan.main.stages) * count
    graph, costs = Graph(), dict[Task, float]()
    for part, coverage in ((n, plan.coverage(part=n)) for n in range(count)):
        if coverage:

            def own(task: Task, part: int = part) -> Task:
                return task._replace(route=task.route + 2 * part)

            graph |= {own(t): tuple(map(own, needs)) for t, needs in task_graph(coverage).items()}
            costs |= {own(task): cost for task, cost in _costs(plan, coverage).items()}
    for workers in _WORKERS:
        written = writing / cores / min(workers, len(plan.shards) + len(plan.compile_jobs) or 1)
        validated = simulate(graph, workers, lambda task: costs.get(task, 0) / cores)
        times[workers] = round(start + written + validated, 1)
    worth = next(
        n for n in _WORKERS if times[n] <= _NEARLY_BEST * min(times.values()) + _WORKER_SECONDS
    )
    # This machine's workers share its cores, so it is as fast as one that has them all.
    return Estimate(seconds=times[1], by_workers=times, workers_worth_having=worth)
