"""The least and the greatest value that each integer of a traced program can have."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from hloflow.tasks.sources.read.torch.lowering.decompose import Node, op_name

Bounds = tuple[int, int]
"""Both are included."""

KEEP_EVERY_ELEMENT = (
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "numpy_T", "mT", "expand", "repeat", "flip", "roll"),
    *("contiguous", "clone", "detach", "alias", "to", "_to_copy", "type_as"),
)
_PICK_ELEMENTS = ("slice", "select", "narrow", "index", "index_select", "gather", "expand_as")
_GIVE_PARTS = ("split", "split_with_sizes", "chunk", "unbind")
_DIMENSION_AT = {"argmax": 1, "argmin": 1, "max": 1, "min": 1, "argsort": 1, "sort": 1, "topk": 2}
"""The ops that give positions along a dimension, and which argument names it."""

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def name_of(node: Node) -> str:
    return op_name(node.target).partition(".")[0] if node.op == "call_function" else ""


def dtype_of(node: Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def is_whole(node: Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def bounds_of(nodes: Iterable[Node], limits: Mapping[str, int]) -> dict[Node, Bounds]:
    """`limits` are the inputs', by node. Where nothing else is known, the type's range holds."""
    found: dict[Node, Bounds] = {}

    def known(operand: Any) -> Bounds | None:
        if isinstance(operand, torch.fx.Node):
            return found.get(operand)
        return (operand, operand) if isinstance(operand, int) else None

    for node in filter(is_whole, nodes):
        info = None if dtype_of(node) == torch.bool else torch.iinfo(dtype_of(node))
        least, most = (info.min, info.max) if info else (0, 1)
        limit = limits.get(node.name)
        own = (0, limit - 1) if limit else _of_result(node, known)
        found[node] = own if own and least <= own[0] and own[1] <= most else (least, most)
    return found


def _of_result(node: Node, known: Callable[[Any], Bounds | None]) -> Bounds | None:
    name, (first, second, third) = name_of(node), map(known, (*node.args, None, None, None)[:3])
    if name == "getitem":
        maker, position = node.args
        if name_of(maker) in _DIMENSION_AT and position == 1:
            return _positions(maker)
        return known(maker.args[0]) if name_of(maker) in _GIVE_PARTS else None
    if name in ("argmax", "argmin", "argsort"):
        return _positions(node)
    if name in (*KEEP_EVERY_ELEMENT, *_PICK_ELEMENTS):
        return first
    if name == "arange" and all(isinstance(each, int) for each in node.args):
        steps = range(*node.args)
        return (min(steps[0], steps[-1]), max(steps[0], steps[-1])) if steps else None
    if first is None or node.kwargs.keys() - {"min", "max"}:
        return None
    if name in ("clamp", "clip"):
        low, high = (known(argument(node, at, key)) for at, key in ((1, "min"), (2, "max")))
        first = (max(first[0], low[0]), max(first[1], low[1])) if low else first
        return (min(first[0], high[0]), min(first[1], high[1])) if high else first
    if second is None or third is not None:
        return None
    if name == "remainder" and second[0] > 0:
        return 0, second[1] - 1
    combine = operator.floordiv if name == "floor_divide" and second[0] > 0 else None
    if combine := combine or _ARITHMETIC.get(name):
        corners = [combine(a, b) for a in first for b in second]
        return min(corners), max(corners)
    return None


def _positions(node: Node) -> Bounds:
    example, name = node.args[0].meta["val"], name_of(node)
    dim = argument(node, _DIMENSION_AT[name], "dim", None if name in ("argmax", "argmin") else -1)
    return 0, (example.numel() if dim is None or not example.ndim else example.shape[dim]) - 1
