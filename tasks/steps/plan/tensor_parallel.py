"""Splitting a model's programs for tensor parallelism. This runs in a child process."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hloflow.spec import digests
from hloflow.spec.errors import InputError, some
from hloflow.spec.signature import TOKEN
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import Operand, Stage
from hloflow.tasks.base.model import Programs
from hloflow.tasks.base.survey import survey

if TYPE_CHECKING:
    from hloflow.ir.shard.tensor_parallel import SplitPlanner

_OFFERED = range(2, 65)

Use = tuple[str, tuple[int, ...]]
"""A program, and which of its arguments are weights."""


def _use(stage: Stage) -> Use:
    return stage.program, tuple(stage.weights)


def split_programs(
    programs: Programs, count: int, whole_loops: Sequence[str] = ()
) -> tuple[Programs, tuple[str, ...]]:
    """The programs for groups of `count` devices, and notes on what couldn't be split."""
    from hloflow.ir import mlir
    from hloflow.ir.rewrite import edges, packed_arguments
    from hloflow.ir.shard import shardings
    from hloflow.ir.shard.tensor_parallel import SplitPlanner

    stages: dict[Use, list[Stage]] = defaultdict(list)
    caches: dict[Use, dict[int, int | None]] = defaultdict(dict)
    for function in programs.functions.values():
        made = (spec for stage in function.stages for spec in stage.outputs)
        if any(spec.dtype == TOKEN for spec in (*function.inputs, *made)):
            raise InputError(
                "--tensor-parallel can't split a function that takes or passes tokens",
                "Spread it with --devices alone, or export it without its side effects.",
            )
        for stage in function.stages:
            stages[_use(stage)].append(stage)
            sources = {result: argument for argument, result in function.updates(stage).items()}
            kept = (p for p, spec in enumerate(stage.outputs) if spec.name in function.carried)
            caches[_use(stage)].update({result: sources.get(result) for result in kept})
    with mlir.context():
        flows = {}
        for use in stages:
            module = mlir.parse(programs.portable[use[0]])
            shardings.forget(module)
            packed_arguments.spell_out(module)
            flows[use] = SplitPlanner(module, use[1])
        notes = (*_judge_loops(flows, stages, count, whole_loops), *_judge(flows, stages, count))
        split = {}
        for use, flow in flows.items():
            flow.apply(flow.choose(count), count, caches[use])
            if updates := {a: result for result, a in caches[use].items() if a is not None}:
                edges.donate(flow.module, updates)
            split[use] = mlir.to_portable(flow.module)
    keys = {use: digests.digest(program)[:32] for use, program in split.items()}
    functions = {
        name: f.replace(stages=tuple(s.replace(program=keys[_use(s)]) for s in f.stages))
        for name, f in programs.functions.items()
    }
    surveyed = survey(
        functions, {keys[use]: program for use, program in split.items()}, programs.precision
    )
    # Gathering a value on every device doesn't copy it.
    working = {key: programs.working[use[0]] for use, key in keys.items()}
    return replace(surveyed, working=working), notes


def _judge_loops(
    flows: dict[Use, SplitPlanner], stages: dict[Use, list[Stage]], count: int, why: Sequence[str]
) -> tuple[str, ...]:
    """Refuse if loops keep most of the weights whole, and note it if they keep some."""
    sizes, looped = dict[Operand, float](), dict[Operand, float]()
    for use, flow in flows.items():
        for stage, position in itertools.product(stages[use], use[1]):
            sizes[stage.arguments[position]] = size = flow.graph.sizes[position]
            looped |= {stage.arguments[position]: size} if position in flow.looped else {}
    if not looped:
        return ()
    whole, total = sum(looped.values()), sum(sizes.values())
    names = some(dict.fromkeys(weight.name for weight in looped), most=3)
    said = (
        f"--tensor-parallel {count} can't split {names}, which a loop or a branch takes whole: "
        f"every device holds those {format_size(int(whole))}, {whole / total:.0%} of the weights"
    )
    if whole > total / 2:
        raise InputError(said, *why, "Use --devices alone, or export it without that loop.")
    return (f"{said}.",)


def _judge(
    flows: dict[Use, SplitPlanner], stages: dict[Use, list[Stage]], count: int
) -> tuple[str, ...]:
    """Refuse a count that leaves most of the weights whole, and note one that leaves some."""

    def outcome(parts: int) -> tuple[float, float, list[str]]:
        split = whole = 0.0
        names: list[str] = []
        for use, flow in flows.items():
            choice, sizes = flow.choose(parts), flow.graph.sizes
            uneven = [weight for weight in choice.uneven if weight not in choice.axes]
            split += len(stages[use]) * sum(sizes[weight] for weight in choice.axes)
            whole += len(stages[use]) * sum(sizes[weight] for weight in uneven)
            names += [stage.arguments[weight].name for stage in stages[use] for weight in uneven]
        return split, whole, list(dict.fromkeys(names))

    split, whole, names = outcome(count)
    if split and not whole:
        return ()
    outcomes = {parts: outcome(parts) for parts in _OFFERED}
    usable = [parts for parts, (cut, left, _) in outcomes.items() if cut > left]
    even = [parts for parts in usable if not outcomes[parts][1]]
    if split > whole:
        better = f" These values split all of them: {_listed(even)}." if even else ""
        return (
            f"--tensor-parallel {count} doesn't divide the heads or the size of "
            f"{some(names, most=3)}, so every device holds those whole.{better}",
        )
    if not names and not usable:
        raise InputError(
            "--tensor-parallel finds no weight to split: no matmul in the model takes one",
            "If the weights are arguments, bind them with --checkpoint; or use --devices alone.",
        )
    raise InputError(
        f"--tensor-parallel {count} doesn't divide the heads or the size of "
        f"{some(names, most=3) or 'any weight'}",
        f"These values work: {_listed(even or usable)}." if usable else "Use --devices alone.",
        tensor_parallel_choices=even or usable,
    )


def _listed(counts: list[int]) -> str:
    return ", ".join(map(str, counts))
