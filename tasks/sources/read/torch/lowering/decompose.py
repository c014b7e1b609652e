"""Brings the ops that have no rule down to those that have, with PyTorch's own decompositions.

`run_decompositions` traces the whole model again, which takes longer than the export did. A deep
model has only a few dozen distinct calls, so each of those is decomposed once, as it is met.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from hloflow.spec.errors import first_line
from hloflow.tasks.sources.read.torch.lowering import (
    elementwise,
    indexing,
    products,
    rare,
    reductions,
    shapes,
)
from hloflow.tasks.sources.read.torch.lowering.masked_rows import compute_every_row
from hloflow.tasks.sources.read.torch.lowering.table import RULES, UnsupportedError

Node = Any
Graph = Any

_RULE_MODULES = (elementwise, indexing, products, rare, reductions, shapes)
"""Importing these is what fills the table."""

_ON_NUMBERS = (operator.getitem, operator.eq, operator.ge, operator.le, operator.gt, operator.lt)
_ALWAYS_NEW = {
    *("zeros", "ones", "zeros_like", "ones_like", "new_zeros", "new_ones", "new_full", "pad"),
    *("softmax", "layer_norm", "conv1d"),
}
"""Composite ops whose results models often change in place. Tracing again triples the time."""


def op_name(op: Any) -> str:
    """`add.Tensor` for `aten.add.Tensor`."""
    return str(getattr(op, "__name__", op))


def rule_for(op: Any) -> Callable[..., Any] | None:
    return RULES.get(op_name(op)) or RULES.get(op_name(op).partition(".")[0])


@functools.cache
def decompositions() -> dict[Any, Any]:
    """PyTorch's ways down to core ATen, and through the core ops that have no rule."""
    core = dict(torch.export.default_decompositions().materialize())
    beyond = {
        op: way
        for op, way in decomposition_table.items()
        if torch.Tag.core in getattr(op, "tags", ()) or "upsample" in op_name(op)
    }
    return {op: way for op, way in (beyond | core).items() if not rule_for(op)}


def functional(program: Any) -> Any:
    """An exported program that changes no tensor in place and has no nested graph."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    if all(_is_pure(node.target) or _pure_twin(node) for node in calls):
        for node in calls:
            if not _is_pure(node.target):
                node.target = _pure_twin(node)
    else:
        program = program.run_decompositions(dict(decompositions()))
    compute_every_row(program.graph)
    return program


def _is_pure(op: Any) -> bool:
    on_numbers = op in _ON_NUMBERS
    return on_numbers or (hasattr(op, "_schema") and not op._schema.is_mutable)


def _makes_fresh_memory(node: Node) -> bool:
    if node.target is operator.getitem:
        return _makes_fresh_memory(node.args[0])
    if node.op != "call_function" or not hasattr(node.target, "_schema"):
        return False
    # Composite ops, which have no rule, may return their operand without declaring it.
    aliases = any(result.alias_info for result in node.target._schema.returns)
    copies = rule_for(node.target) or op_name(node.target).partition(".")[0] in _ALWAYS_NEW
    return bool(copies) and not aliases


def _pure_twin(node: Node) -> Any:
    """`div` for `div_`, where nothing else could see that the operand changed."""
    name, _, overload = op_name(node.target).partition(".")
    if name == "detach_":
        return torch.ops.aten.detach.default
    if not name.endswith("_") or not _makes_fresh_memory(node.args[0]):
        return None
    others = [user for user in node.args[0].users if user is not node]
    if not all(user < node and _makes_fresh_memory(user) for user in others):
        return None
    twin = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
    return twin if rule_for(twin) else None


@dataclass(frozen=True)
class _Layout:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, example: Any) -> _Layout:
        return cls(tuple(example.shape), tuple(example.stride()), example.dtype)


def decomposed(node: Node) -> tuple[Graph, list[Node]]:
    """A graph that does what `node` does, and the nodes that its placeholders stand for."""
    leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
    operands = [leaf for leaf in leaves if isinstance(leaf, torch.fx.Node)]
    signature = pytree.tree_map_only(torch.fx.Node, lambda n: _Layout.of(n.meta["val"]), leaves)
    return _trace(node.target, structure, *signature), operands


@functools.lru_cache(maxsize=4096, typed=True)
def _trace(op: Any, structure: Any, *signature: Any) -> Graph:
    def call(*tensors: Any) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(each, _Layout) else each for each in signature]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return pytree.tree_leaves(op(*args, **kwargs))

    def trace(function: Any) -> Any:
        with FakeTensorMode(allow_non_fake_inputs=True):
            blanks = [torch.empty_strided(**vars(s)) for s in signature if isinstance(s, _Layout)]
        with torch.no_grad(), enable_python_dispatcher():
            return make_fx(function, decompositions(), "fake", True)(*blanks)

    try:
        traced = trace(call)
        if not all(_is_pure(n.target) for n in traced.graph.nodes if n.op == "call_function"):
            traced = trace(torch.func.functionalize(traced))
    except RuntimeError as error:
        raise UnsupportedError(first_line(error)) from error
    if any(each.target is op for each in traced.graph.nodes):
        raise UnsupportedError("")
    return traced.graph
