"""Runs a functional graph of ATen ops on JAX values, and gives the trace as StableHLO."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from hloflow.ir import jax_internals, mlir
from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.tasks.sources.calling.arrays import to_numpy
from hloflow.tasks.sources.read.torch.lowering import products
from hloflow.tasks.sources.read.torch.lowering.decompose import (
    Graph,
    Node,
    decomposed,
    op_name,
    rule_for,
)
from hloflow.tasks.sources.read.torch.lowering.products import Joined
from hloflow.tasks.sources.read.torch.lowering.table import (
    ResultType,
    UnsupportedError,
    Value,
    convert,
    numpy_type,
)

ROOT = "wrapped"
"""What tracing puts in front of a module's own paths."""

RANGES = "hloflow_ranges"
"""The key of a node's `meta` that lists `Range`s. The node is all NaN unless each of them holds."""

_DEPENDS_ON_DATA = "its result's shape or value depends on the data"

_ALONG_AN_AXIS = {
    *("sort", "topk", "min", "max", "argmin", "argmax", "cumsum", "cumprod", "cummax", "cummin"),
    *("_softmax", "_log_softmax", "index_select", "gather"),
}


class Range(NamedTuple):
    """Every element of `positions` must be at least `low`, and below `high`."""

    positions: Node
    low: int
    high: int


class Check(NamedTuple):
    """A reason for which PyTorch raises, and XLA would give some answer."""

    values: Node
    fails: Callable[[Value], Value]
    """Takes them as int64, and says which are at fault."""
    error: str


def first_failure(checks: Sequence[Check], values: Sequence[Value]) -> Value:
    """The number, from 1, of the first check that its `values` fail, or else 0."""
    found = jnp.int32(0)
    for number in reversed(range(len(checks))):
        faults = checks[number].fails(jnp.asarray(values[number], jnp.int64))
        found = jnp.where(jnp.max(faults.astype(jnp.int32), initial=0) > 0, number + 1, found)
    return found


def place_of(node: Node) -> str:
    path, kind = _module_of(node)
    return f"{path or 'the model itself'}{f' ({kind})' if kind else ''}"


def _module_of(node: Node) -> tuple[str, str]:
    """The path and class of the innermost module that made a node."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", "")
    return path.removeprefix(ROOT).lstrip("."), str(kind).rpartition(".")[2]


def _needed(graph: Graph, results: Sequence[Node], known: Collection[Node] = ()) -> list[Node]:
    """The nodes that `results` depend on, in order. Assertions are thereby left out."""
    live = {result for result in results if isinstance(result, torch.fx.Node)}
    for node in reversed(graph.nodes):
        if node in live and node not in known:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live and node not in known]


def used_placeholders(graph: Graph, results: Sequence[Node]) -> list[Node]:
    """The graph's arguments that `results` depend on, in order of first use."""
    uses = [used for node in _needed(graph, results) for used in node.all_input_nodes]
    return [node for node in dict.fromkeys([*uses, *results]) if node.op == "placeholder"]


def _is_fixed(example: Any) -> bool:
    if isinstance(example, torch.Tensor):
        return all(type(size) is int for size in example.shape)
    if isinstance(example, list | tuple):
        return all(map(_is_fixed, example))
    return not isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)


def data_dependent(graph: Graph) -> dict[Node, Node]:
    """For each node that comes from a shape or a number that depends on the data, its origin."""
    origins: dict[Node, Node] = {}
    for node in graph.nodes:
        earlier = [origins[operand] for operand in node.all_input_nodes if operand in origins]
        if earlier or not _is_fixed(node.meta.get("val")):
            origins[node] = earlier[0] if earlier else node
    return origins


def require_fixed_shapes(graph: Graph, results: Sequence[Node]) -> None:
    origins = data_dependent(graph)
    if origin := next((origins[node] for node in results if node in origins), None):
        raise _refusal(
            origin,
            _DEPENDS_ON_DATA,
            "A bundle's shapes are fixed. Keep every element, and mask some out with torch.where.",
        )


def _result(example: Any) -> ResultType:
    if not isinstance(example, torch.Tensor) or not _is_fixed(example):
        raise UnsupportedError(_DEPENDS_ON_DATA)
    return ResultType(tuple(example.shape), numpy_type(example.dtype))


def _typed(value: Value, example: Any) -> Value:
    if value is None or example is None:
        return None
    out = _result(example)
    if tuple(value.shape) != out.shape:
        raise AssertionError(f"a rule gave the shape {value.shape} where PyTorch has {out.shape}")
    return convert(value, out.dtype)


def _as_vectors(lower: Callable[..., Value], out: ResultType, args: Any, kwargs: Any) -> Value:
    """PyTorch lets a tensor with no axes stand for one with a single element."""
    given = (jnp.atleast_1d(each) if hasattr(each, "ndim") else each for each in args)
    made = lower(ResultType(out.shape or (1,), out.dtype), *given, **kwargs)
    return jax.tree.map(lambda each: each.reshape(out.shape), made)


def _apply(node: Node, fetch: Callable[[Node], Value]) -> Value:
    if node.target is operator.getitem:
        if (taken := fetch(node.args[0])[node.args[1]]) is None:
            raise UnsupportedError("that result is only for training")
        return taken
    if not hasattr(node.target, "_schema"):
        raise UnsupportedError("control flow or a number that depends on the data")
    lower, example = rule_for(node.target), node.meta.get("val")
    several = isinstance(example, list | tuple)
    # A gradient that isn't asked for is None.
    out = _result(next(each for each in example if each is not None) if several else example)
    if op_name(node.target).startswith("as_strided."):
        operand = node.args[0].meta["val"]
        if not operand.is_contiguous() or operand.storage_offset():
            raise UnsupportedError("its operand isn't contiguous")
    if lower is None:
        inner, operands = decomposed(node)
        given = dict(zip(inner.find_nodes(op="placeholder"), map(fetch, operands), strict=True))
        results = inner.output_node().args[0]
        made = iter(evaluate(inner, [*filter(None, results)], given.__getitem__, nested=True))
        return [each and next(made) for each in results] if several else next(made)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fetch)
    if op_name(node.target).partition(".")[0] in _ALONG_AN_AXIS and not args[0].ndim:
        values = _as_vectors(lower, out, args, kwargs)
    else:
        values = lower(out, *args, **kwargs)
    if not several:
        return _typed(values, example)
    return [_typed(value, each) for value, each in zip(values, example, strict=True)]


def evaluate(
    graph: Graph,
    results: Sequence[Node],
    argument: Callable[[Node], Value],
    *,
    keep_apart: bool = False,
    nested: bool = False,
    known: Mapping[Node, Value] | None = None,
) -> list[Value]:
    """The values of `results`, going no further back than those that are `known`.

    `argument` gives a placeholder's value when it is first used, so that whatever makes a weight
    lies in the weight's own layer. With `keep_apart`, stacks and concatenations stay `Joined`.
    A `nested` graph decomposes an op that the user wrote, and leaves a refusal to name that op.
    """
    values = dict(known or {})

    def joined(node: Node) -> Value:
        if node not in values:
            values[node] = argument(node)
        return values[node]

    def plain(node: Node) -> Value:
        return products.whole(joined(node))

    for node in _needed(graph, results, known or ()):
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(graph.owning_module)
            values[node] = to_numpy(constant) if isinstance(constant, torch.Tensor) else constant
        if node.op != "call_function":
            continue
        name, (path, _) = op_name(node.target), _module_of(node)
        with jax.named_scope(path) if path else nullcontext():
            if keep_apart and name in ("stack.default", "cat.default"):
                dim = (node.args[1] if len(node.args) > 1 else 0) % node.meta["val"].ndim
                parts = [joined(part) for part in node.args[0]]
                values[node] = Joined(parts, dim, stacked=name == "stack.default")
                continue
            fetch = joined if name.startswith("expert_linear.") else plain
            try:
                values[node] = _apply(node, fetch)
            except UnsupportedError as error:
                raise (error if nested else _refusal(node, str(error))) from None
            for index, low, high in node.meta.get(RANGES, ()):
                positions = convert(plain(index), numpy_type(torch.int64))
                holds = jnp.all((positions >= low) & (positions < high))
                values[node] = jnp.where(holds, plain(node), jnp.nan)
    return [joined(result) if keep_apart else plain(result) for result in results]


def _refusal(node: Node, cause: str, fix: str = "") -> InputError:
    target, where = node.target, place_of(node)
    op = target if hasattr(target, "_schema") else op_name(target)
    # Attention and recurrent ops are marked as random for a dropout that is off in inference.
    excused = any(word in op_name(target) for word in ("attention", "lstm", "gru", "rnn"))
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and not excused:
        return InputError(
            f"can't lower {op}, used by {where}: it draws random numbers, so no two calls give "
            "the same answer",
            "Turn that off for inference, or pass the noise as an input.",
        )
    return InputError(
        f"can't lower {op}, used by {where}{f': {cause}' if cause else ''}",
        fix
        or "Rewrite that module without the op, or export the model to StableHLO another way and "
        "convert that.",
    )


def to_stablehlo(
    function: Callable[..., Sequence[Value]], arguments: Sequence[tuple[str, Sequence[int]]]
) -> bytes:
    """Bytecode whose `main` is `function`, of arguments with these types and shapes."""

    def main(*values: Value) -> tuple[Value, ...]:
        return tuple(function(*values))

    xla.devices_of(CPU)  # Starts JAX our way, without probing for absent accelerators.
    with (
        jax.enable_x64(True),
        jax_internals.self_contained(),
        jax.numpy_dtype_promotion("standard"),
    ):
        types = [
            jax.ShapeDtypeStruct(tuple(shape), dtypes.named(dtype).numpy)
            for dtype, shape in arguments
        ]
        traced = jax.jit(main, keep_unused=True).trace(*types)
        return mlir.to_bytecode(traced.lower(lowering_platforms=("cpu",)).compiler_ir())
