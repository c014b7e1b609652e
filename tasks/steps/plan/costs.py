"""What each stage of a model puts on a device, from its wiring and its programs' splits."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping

from hloflow.spec.wiring import StagedFunction, all_stages
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Programs
from hloflow.tasks.steps.plan.placement import Cost


def weight_splits(
    programs: Programs, weights: Mapping[str, LazyTensor]
) -> dict[str, tuple[int, ...]]:
    """Each weight that is split, as the first stage to split it does."""
    splits: dict[str, tuple[int, ...]] = {}
    for stage in all_stages(programs.functions):
        for operand, split in zip(stage.arguments, programs.splits[stage.program], strict=True):
            if operand.kind == "weight" and split:
                own = split[1:] if operand.count else split
                sizes = zip(weights[operand.names[0]].shape, own, strict=True)
                if not any(size % parts for size, parts in sizes):
                    splits |= {name: own for name in operand.names if name not in splits}
    return splits


def stage_costs(programs: Programs, weights: Mapping[str, LazyTensor]) -> dict[str, list[Cost]]:
    cache = {
        stage.arguments[position].name: math.prod(programs.splits[stage.program][position] or ())
        for function in programs.functions.values()
        for stage in function.stages
        for position in function.updates(stage)
    }
    return {name: _costs(f, programs, weights, cache) for name, f in programs.functions.items()}


def _costs(
    function: StagedFunction,
    programs: Programs,
    weights: Mapping[str, LazyTensor],
    cache: Mapping[str, int],
) -> list[Cost]:
    """`cache` has the number of parts that each tensor of a KV cache is split into."""
    sizes = {("input", spec.name): spec.nbytes for spec in function.inputs}
    lasting = {*sizes, *(("value", name) for name in function.results)}
    made_in: dict[tuple[str, str], int] = {}
    for position, stage in enumerate(function.stages):
        taken = (("value", name) for name in stage.takes)
        lasting.update(key for key in taken if made_in[key] < position - 1)
        for spec in stage.outputs:
            sizes["value", spec.name], made_in["value", spec.name] = spec.nbytes, position

    costs = []
    for stage in function.stages:
        held: dict[Hashable, int] = {}
        values: dict[Hashable, int] = {}
        for operand, split in zip(stage.arguments, programs.splits[stage.program], strict=True):
            parts = math.prod(split or ())
            if operand.kind == "weight":
                size = Weights(weights).bytes_of([operand])
                held[operand.name, operand.index, split] = size // parts
            else:
                values[operand.kind, operand.name] = sizes[operand.kind, operand.name] // parts
        argument_bytes = sum(held.values()) + sum(values.values())
        for position in function.updates(stage):  # Its updated value is the same memory.
            del values["input", stage.arguments[position].name]
        values.update({("value", s.name): s.nbytes // cache.get(s.name, 1) for s in stage.outputs})
        state: dict[Hashable, int] = {key: size for key, size in values.items() if key in lasting}
        passing = sum(values.values()) - sum(state.values())
        costs.append(Cost(stage.name, stage.program, held, state, argument_bytes, passing))
    return costs
