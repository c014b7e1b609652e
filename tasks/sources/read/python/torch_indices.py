"""Positions out of range, for which PyTorch raises and XLA quietly takes the nearest one.

An input whose every element indexes a table gets a limit that the runtime enforces. A position
that is computed, or is only a part of an input, can't be judged before the program runs. So the
program checks it, and has an output that tells the runtime to raise. The floats that come from
such a position are NaN as well, for whoever runs a stage's program without the runtime.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from hloflow.spec.errors import some
from hloflow.tasks.sources.read.python.torch_bounds import (
    KEEP_EVERY_ELEMENT,
    Bounds,
    argument,
    bounds_of,
    dtype_of,
    is_whole,
    name_of,
)
from hloflow.tasks.sources.read.torch.exporter import Traced
from hloflow.tasks.sources.read.torch.lowering.decompose import Node
from hloflow.tasks.sources.read.torch.lowering.graph import (
    RANGES,
    Check,
    Range,
    data_dependent,
    place_of,
    used_placeholders,
)
from hloflow.tasks.sources.read.torch.lowering.table import Value

_ALONG_A_DIMENSION = (
    *("index_select", "gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_fill", "index_reduce"),
)
_FROM_EITHER_END = ("index", "index_put", "index_fill", "take")
_GIVE_POSITIONS = ("argmax", "argmin", "argsort", "topk", "sort")
_LOSSES = ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d", "nll_loss_forward")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")

_Fault = tuple[Node, Callable[[Value], Value], str]
"""Values, which of them PyTorch raises for, and why."""


def _nodes(traced: Traced) -> list[Node]:
    """No result needs those that are left out, which have no fixed shape."""
    unfixed = data_dependent(traced.program.graph)
    return [node for node in traced.program.graph.nodes if node not in unfixed]


def _ranges(node: Node) -> Iterator[Range]:
    """What PyTorch demands of the op's operands."""
    name, args = name_of(node), node.args
    first = next(iter(node.all_input_nodes), None)
    shape: Any = getattr(first.meta.get("val"), "shape", ()) if first else ()
    sizes: list[tuple[Any, int]] = []
    if name in ("embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"):
        sizes = [(args[1], shape[0])]
    elif name == "one_hot":
        sizes = [(args[0], node.meta["val"].shape[-1])]
    elif name in _ALONG_A_DIMENSION and shape:
        sizes = [(args[2], shape[args[1]])]
    elif name == "take" or (name == "take_along_dim" and argument(node, 2, "dim") is None):
        sizes = [(args[1], args[0].meta["val"].numel())]  # With a dimension, any index wraps.
    elif name in ("index", "index_put") and all(dtype_of(i) != torch.bool for i in args[1] if i):
        sizes = list(zip(args[1], shape, strict=False))
    for index, size in sizes:
        if isinstance(index, torch.fx.Node):
            yield Range(index, -size if name in _FROM_EITHER_END else 0, size)


def _whole_input(index: Node) -> Node:
    """The value that `index` is all the elements of."""
    while name_of(index) in KEEP_EVERY_ELEMENT:
        source = index.args[0]
        if dtype_of(index) not in (dtype_of(source), torch.int64):
            break
        index = source
    return index


def limits(traced: Traced) -> dict[str, int]:
    """For each input that PyTorch takes only from 0 up to a limit, that limit."""
    inputs, graph = traced.inputs_by_node, traced.program.graph
    whole: dict[Node, int] = {}
    others: list[Range] = []
    for check in (check for node in _nodes(traced) for check in _ranges(node)):
        source = _whole_input(check.positions)
        if source.name in inputs and not check.low and not dtype_of(source).is_floating_point:
            whole[source] = min(whole.get(source, check.high), check.high)
        else:
            others.append(check)
    # Validation draws values up to the limit, which a smaller table for some of them may not take.
    return {
        inputs[source.name].name: limit
        for source, limit in whole.items()
        if source not in used_placeholders(graph, [c.positions for c in others if c.high < limit])
    }


def guard(traced: Traced, enforced: Mapping[str, int]) -> None:
    """Have the program check the positions that come from inputs, and that no limit covers."""
    inputs = traced.inputs_by_node
    from_inputs: set[Node] = set()
    waiting: dict[Node, list[Range]] = {}
    for node in _nodes(traced):
        operands = node.all_input_nodes
        if node.name in inputs or (
            not from_inputs.isdisjoint(operands) and name_of(node) not in _GIVE_POSITIONS
        ):
            from_inputs.add(node)
        checks = [check for operand in operands for check in waiting.get(operand, ())]
        for check in _ranges(node):
            source = inputs.get(_whole_input(check.positions).name)
            covered = source and enforced.get(source.name, check.high + 1) <= check.high
            if check.positions in from_inputs and not covered:
                checks.append(check)
        # An integer can't be NaN, so its checks go on to whatever is made from it.
        if checks and dtype_of(node) and dtype_of(node).is_floating_point:
            node.meta[RANGES] = list(dict.fromkeys(checks))
        elif checks:
            waiting[node] = list(dict.fromkeys(checks))


def checks(traced: Traced, enforced: Mapping[str, int]) -> list[Check]:
    """Each reason to raise that depends on the inputs, and that their limits don't rule out."""
    inputs, nodes = traced.inputs_by_node, _nodes(traced)
    bounds = bounds_of(nodes, {node: enforced.get(spec.name, 0) for node, spec in inputs.items()})
    behind: dict[Node, dict[str, None]] = {}
    found: dict[object, Check] = {}
    for node in nodes:
        own = [inputs[node.name].name] if node.name in inputs else []
        behind[node] = dict.fromkeys(own + [n for o in node.all_input_nodes for n in behind[o]])
        for values, fails, fault in _faults(node, bounds):
            if behind[values]:
                error = f"in {place_of(node)}, {fault}, for this {some(behind[values])}"
                found.setdefault((values, fault), Check(values, fails, error))
    return list(found.values())


def _faults(node: Node, bounds: Mapping[Node, Bounds]) -> Iterator[_Fault]:
    name, ranges, ignored = name_of(node), list(_ranges(node)), None
    operands: tuple[Any, ...] = (*node.args, None, None)
    first, second = operands[:2]
    if name in _LOSSES and is_whole(second):
        scores, ignored = first.meta["val"], argument(node, 4, "ignore_index", -100)
        ranges = [Range(second, 0, scores.shape[min(scores.ndim - 1, 1)])]
    elif name.startswith("max_unpool"):
        ranges = [Range(second, 0, math.prod(node.args[2]))]
    for index, low, high in ranges:
        if index in bounds and not low <= bounds[index][0] <= bounds[index][1] < high:
            outside = partial(_outside, low, high, low if ignored is None else ignored)
            yield index, outside, f"{name} gets an index outside {low} to {high - 1}"
    divisor = bounds.get(second) if name in _DIVISIONS and is_whole(node) else None
    if divisor and divisor[0] <= 0 <= divisor[1]:
        yield second, lambda values: values == 0, "an integer is divided by zero"
    if name == "masked_scatter" and (mask := second.meta["val"]).numel():
        most = node.args[2].meta["val"].numel() // (node.meta["val"].numel() // mask.numel())
        if most < mask.numel():
            yield second, lambda chosen: chosen.sum() > most, f"{name} runs out of values"
    if name == "_assert_async":
        yield first, lambda holds: holds == 0, f"an assertion fails ({second or 'no message'})"


def _outside(low: int, high: int, ignored: int, positions: Value) -> Value:
    return ((positions < low) | (positions >= high)) & (positions != ignored)
