"""Turning constants into named arguments of `main`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxlib.mlir import ir

from hloflow.ir import constants, edits, mlir, scalars
from hloflow.ir.mlir import Module, Op, Value, callees
from hloflow.ir.read.names import UniqueNames, constant_name
from hloflow.ir.scan.skeleton import Payload
from hloflow.spec import dtypes
from hloflow.spec.sizes import KIB, MIB
from hloflow.storage.tensors.encodings import HexTensor, SplatTensor
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor

LARGEST_LIFTED_SPLAT = MIB
LARGEST_IN_COMPOSITE = 64 * KIB
"""A larger constant leaves a decomposition, although its composite then has one more operand."""

_SAMPLE_ELEMENTS = 64

# From this operand on, each is a shape or a window's padding value, fixed when it is compiled.
_FIRST_STATIC_OPERAND = {
    "stablehlo.dynamic_broadcast_in_dim": 1,
    "stablehlo.dynamic_conv": 2,
    "stablehlo.dynamic_gather": 2,
    "stablehlo.dynamic_iota": 0,
    "stablehlo.dynamic_pad": 2,
    "stablehlo.dynamic_reshape": 1,
    "stablehlo.real_dynamic_slice": 1,
    "stablehlo.rng": 2,
    "stablehlo.select_and_scatter": 2,
    "stablehlo.set_dimension_size": 1,
}
_SHAPE_CALLS = ("shape_assertion", "stablehlo.dynamic_")
_STEERED = (*edits.CONTROL_FLOW, "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")


@dataclass(frozen=True)
class Lifted:
    """A constant that became an argument."""

    name: str
    tensor: LazyTensor
    payload: int | None
    """None for one so small that the stock parser read it."""


def lift(
    module: Module,
    order: Sequence[str],
    payloads: Sequence[Payload],
    min_bytes: int,
    taken: Iterable[str],
) -> list[Lifted]:
    """Append an argument to `main` for each distinct constant of at least `min_bytes`.

    Calls must be inlined. `order` lists functions after those they use; `taken`, names to avoid.
    """
    functions = mlir.functions(module)
    _move_out_of_composites(functions, order, payloads, max(min_bytes, LARGEST_IN_COMPOSITE))
    main = functions[mlir.ENTRY]
    block = mlir.body(main)
    needed = _needed_by_compiler(main)
    names = UniqueNames(taken)
    arguments: dict[LazyTensor, Value] = {}
    unread: dict[object, LazyTensor | None] = {}
    lifted: list[Lifted] = []
    for op in [op for op in _in_reach(main) if not len(op.operands) and len(op.results) == 1]:
        payload = constants.payload_of(op)
        if payload is None and op.name != constants.CONSTANT:
            continue
        if not edits.is_used(op.result):
            op.erase()
            continue
        typed = mlir.static_type(op.result.type)
        if not typed or op.result in needed or dtypes.byte_size(*typed) < max(min_bytes, 1):
            continue
        tensor = constants.value_of(op) if payload is None else payloads[payload].tensor
        splat = isinstance(tensor, SplatTensor)
        if not tensor or (splat and (min_bytes or tensor.nbytes > LARGEST_LIFTED_SPLAT)):
            continue
        twin = tensor if tensor in arguments else _first_equal(tensor, unread)
        if twin not in arguments:
            name = constant_name(op) or (payload is not None and payloads[payload].name)
            lifted.append(Lifted(names.claim(name or f"const{len(lifted)}"), tensor, payload))
            arguments[twin] = block.add_argument(op.result.type, ir.Location.name(lifted[-1].name))
        edits.replace(op, [arguments.setdefault(tensor, arguments[twin])])
    edits.refresh_signature(main)
    for op in mlir.find(module.operation, mlir.CUSTOM_CALL) if payloads else ():
        if (payload := constants.payload_of(op)) is not None:
            constants.replace_by_tensor(op, payloads[payload].tensor)
    return lifted


def _in_reach(op: Op) -> Iterator[Op]:
    """The ops that may use a function's arguments: not those of a reducer or a comparator."""
    for region in op.regions:
        for inner in mlir.operations(region.blocks[0]):
            yield inner
            if inner.name in edits.CONTROL_FLOW:
                yield from _in_reach(inner)


def _needed_by_compiler(main: Op) -> set[Value]:
    """The values that must stay computable from constants."""
    shapes: list[Value] = []
    counters: list[Value] = []
    needed: set[Value] = set()
    for op in _in_reach(main):
        name = op.name
        if name in _FIRST_STATIC_OPERAND:
            shapes += list(op.operands)[_FIRST_STATIC_OPERAND[name] :]
        elif name == "stablehlo.reduce_window":
            shapes += list(op.operands)[len(op.results) :]
        elif name == "stablehlo.custom_call":
            shapes += _shape_operands(op)
        elif name in _STEERED or name == "stablehlo.return":
            counters += op.operands
        if len(op.regions) and name not in edits.CONTROL_FLOW:
            needed.update(value for inner in mlir.walk(op) for value in inner.operands)
    for pending, only_scalars in ((shapes, False), (counters, True)):
        seen: set[Value] = set()
        while pending:
            value = pending.pop()
            if value in seen or (only_scalars and not scalars.is_integer_scalar(value.type)):
                continue
            seen.add(value)
            source = edits.producer(value)
            small = (typed := mlir.static_type(value.type)) and math.prod(typed[1]) <= KIB
            if source is not None and small and source.name != "stablehlo.get_dimension_size":
                pending += source.operands
            if small:
                needed.add(value)
    return needed


def _shape_operands(call: Op) -> list[Value]:
    operands = list(call.operands)
    if mlir.call_target(call).startswith(_SHAPE_CALLS):
        return operands
    return operands[-len(call.results) :] if "indices_of_shape_operands" in call.attributes else []


def _move_out_of_composites(
    functions: dict[str, Op], order: Sequence[str], payloads: Sequence[Payload], min_bytes: int
) -> None:
    if len(functions) == 1:
        return
    uses: dict[str, list[Op]] = {}
    for function in functions.values():
        for op in mlir.walk(function):
            for callee in callees(op):
                uses.setdefault(callee, []).append(op)
    for key in order:
        if key not in uses or any(op.name != "stablehlo.composite" for op in uses[key]):
            continue
        indexed = ((op, constants.payload_of(op)) for op in _in_reach(functions[key]))
        large = [
            op for op, i in indexed if i is not None and payloads[i].tensor.nbytes >= min_bytes
        ]
        if not large:
            continue
        for composite in uses[key]:
            point = ir.InsertionPoint(composite)
            operands = [*composite.operands, *(op.clone(ip=point).result for op in large)]
            results = [result.type for result in composite.results]
            attributes = {name: composite.attributes[name] for name in composite.attributes}
            wider = edits.insert(composite, composite.name, results, operands, **attributes)
            edits.replace(composite, wider.results)
        block = mlir.body(functions[key])
        for op in large:
            edits.replace(op, [block.add_argument(op.result.type, op.location)])
        edits.refresh_signature(functions[key])


def _first_equal(tensor: LazyTensor, unread: dict[object, LazyTensor | None]) -> LazyTensor:
    """The first tensor with this content. A whole one is read only if another starts as it does.

    `unread` has each earlier one by what is known of it, and None where that fits several.
    """
    key: object = (tensor.dtype, tensor.shape)
    for look in (_first_bytes, LazyTensor.checksum):
        if key not in unread:
            break
        if (other := unread[key]) is not None:
            unread[key], unread[key, look(other)] = None, other
        key = (key, look(tensor))
    return unread.setdefault(key, tensor) or tensor


def _first_bytes(tensor: LazyTensor) -> bytes:
    count = min(math.prod(tensor.shape), _SAMPLE_ELEMENTS)
    if isinstance(tensor, RawTensor | HexTensor):
        tensor = replace(tensor, shape=(count,))
    return bytes(next(tensor.chunks())[: count * dtypes.named(tensor.dtype).itemsize])
