"""`y[mask] = f(x[mask])` in fixed shapes: `f` gets every row, and the mask picks among the results.

That holds only if `f` treats each row by itself. Any other use of `x[mask]` is left to be refused.
"""

from __future__ import annotations

import functools
import operator
from contextlib import suppress
from typing import Any

import torch

from hloflow.tasks.sources.read.torch.lowering.table import UnsupportedError

Node = Any

_ATEN = torch.ops.aten
_ALONG_LAST_AXES = {_ATEN.linear.default, _ATEN.layer_norm.default, _ATEN.native_layer_norm.default}


def compute_every_row(graph: Any) -> None:
    """The nodes of `f` are copied, so whatever else uses them still gets only the picked rows."""
    for put in graph.find_nodes(op="call_function", target=_ATEN.index_put.default):
        _, (mask, *others), rows, *accumulate = put.args
        by_mask = mask is not None and mask.meta["val"].dtype == torch.bool and not others
        if by_mask and not any((*accumulate, *put.kwargs.values())) and _is_picked(rows):
            with suppress(UnsupportedError), graph.inserting_before(put):
                _select(put, mask)


def _example(node: Node) -> Any:
    example = node.meta.get("val")
    return example[0] if isinstance(example, list | tuple) else example


def _is_picked(node: Node) -> bool:
    """Whether the length of its first axis depends on the data."""
    first = _example(node)
    return torch.is_tensor(first) and first.ndim > 0 and type(first.shape[0]) is not int


def _select(put: Node, mask: Node) -> None:
    target, _, rows = put.args[:3]
    row_rank = target.meta["val"].ndim - mask.meta["val"].ndim

    def call(op: Any, args: Any, kwargs: Any, like: Node) -> Node:
        made = put.graph.call_function(op, args, kwargs)
        given, named = torch.fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        with target.meta["val"].fake_mode:
            made.meta = like.meta | {"val": op(*given, **named)}
        return made

    @functools.cache
    def whole(node: Node) -> Node:
        if node.target is _ATEN.index.Tensor and list(node.args[1]) == [mask]:
            if node.meta["val"].ndim != row_rank + 1:
                raise UnsupportedError("its rows have another rank")
            return node.args[0]
        if not _keeps_rows_apart(node, row_rank):
            raise UnsupportedError("it may mix rows")
        given = node.args, node.kwargs
        args, kwargs = torch.fx.map_arg(given, lambda n: whole(n) if _is_picked(n) else n)
        return call(node.target, args, kwargs, node)

    every = whole(rows)
    chosen = call(_ATEN.view.default, (mask, [*mask.meta["val"].shape, *[1] * row_rank]), {}, put)
    put.target, put.args, put.kwargs = _ATEN.where.self, (chosen, every, target), {}


def _keeps_rows_apart(node: Node, row_rank: int) -> bool:
    picked = [each for each in node.all_input_nodes if _is_picked(each)]
    fixed = [each.meta.get("val") for each in node.all_input_nodes if each not in picked]
    if not picked or not all(map(torch.is_tensor, fixed)):  # A number may be the count of rows.
        return False
    if node.target is operator.getitem:
        return True
    # An integer division would be checked for zeros in the rows that aren't picked too.
    if _example(node).ndim != row_rank + 1 or not _example(node).is_floating_point():
        return False
    if node.target in _ALONG_LAST_AXES:
        axes = 1 if node.target is _ATEN.linear.default else len(node.args[1])
        return picked == [node.args[0]] and axes <= row_rank
    by_element = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return by_element and all(each.ndim <= row_rank for each in fixed)
