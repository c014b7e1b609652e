"""Positions out of range, for which PyTorch raises and XLA quietly takes the nearest one.

An input whose every element indexes a table gets a limit that the runtime enforces. A position
that is computed, or is only a part of an input, can't be judged before the program runs, so the
program checks it and gives NaN.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hloflow.tasks.read.torch.exporter import Traced
from hloflow.tasks.read.torch.lowering.decompose import Node, op_name
from hloflow.tasks.read.torch.lowering.graph import RANGES, Range, used_placeholders

_ALONG_A_DIMENSION = (
    *("index_select", "gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_fill", "index_reduce"),
)
_FROM_EITHER_END = ("index", "index_put", "index_fill", "take", "take_along_dim")
_KEEP_EVERY_ELEMENT = (
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "numpy_T", "mT", "expand", "repeat", "flip", "roll"),
    *("contiguous", "clone", "detach", "alias", "to", "_to_copy", "type_as"),
)
_ALWAYS_IN_RANGE = ("argmax", "argmin", "argsort", "topk", "sort")


def _name(node: Node) -> str:
    return op_name(node.target).partition(".")[0] if node.op == "call_function" else ""


def _dtype(node: Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _ranges(node: Node) -> Iterator[Range]:
    """What PyTorch demands of the op's operands."""
    name, args = _name(node), node.args
    first = next(iter(node.all_input_nodes), None)
    shape: Any = getattr(first.meta.get("val"), "shape", ()) if first else ()
    sizes: list[tuple[Any, int]] = []
    if name in ("embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"):
        sizes = [(args[1], shape[0])]
    elif name == "one_hot":
        sizes = [(args[0], node.meta["val"].shape[-1])]
    elif name in _ALONG_A_DIMENSION and shape:
        sizes = [(args[2], shape[args[1]])]
    elif name in ("take", "take_along_dim"):
        dim = args[2] if len(args) > 2 else None
        sizes = [(args[1], args[0].meta["val"].numel() if dim is None else shape[dim])]
    elif name in ("index", "index_put") and all(_dtype(i) != torch.bool for i in args[1] if i):
        sizes = list(zip(args[1], shape, strict=False))
    for index, size in sizes:
        if isinstance(index, torch.fx.Node):
            yield Range(index, -size if name in _FROM_EITHER_END else 0, size)


def _whole_input(index: Node) -> Node:
    """The value that `index` is all the elements of."""
    while _name(index) in _KEEP_EVERY_ELEMENT:
        source = index.args[0]
        if _dtype(index) not in (_dtype(source), torch.int64):
            break
        index = source
    return index


def limits(traced: Traced) -> dict[str, int]:
    """For each input that PyTorch takes only from 0 up to a limit, that limit."""
    inputs, graph = traced.inputs_by_node, traced.program.graph
    whole: dict[Node, int] = {}
    others: list[Range] = []
    for check in (check for node in graph.nodes for check in _ranges(node)):
        source = _whole_input(check.positions)
        if source.name in inputs and not check.low and not _dtype(source).is_floating_point:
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
    for node in traced.program.graph.nodes:
        operands = node.all_input_nodes
        if node.name in inputs or (
            not from_inputs.isdisjoint(operands) and _name(node) not in _ALWAYS_IN_RANGE
        ):
            from_inputs.add(node)
        checks = [check for operand in operands for check in waiting.get(operand, ())]
        for check in _ranges(node):
            source = inputs.get(_whole_input(check.positions).name)
            covered = source and enforced.get(source.name, check.high + 1) <= check.high
            if check.positions in from_inputs and not covered:
                checks.append(check)
        # An integer can't be NaN, so its checks go on to whatever is made from it.
        if checks and _dtype(node) and _dtype(node).is_floating_point:
            node.meta[RANGES] = list(dict.fromkeys(checks))
        elif checks:
            waiting[node] = list(dict.fromkeys(checks))
