"""Routing the effects that need the host to Python, which is all that XLA's CPU back end calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.effects import effect_of, leaves
from hloflow.ir.mlir import Module, Op, Type, Value, is_token
from hloflow.ir.rewrite import inline, tuples
from hloflow.spec.signature import Effect


def route_to_python(module: Module) -> list[Effect]:
    """Make each host call a call to a Python handler, and give the handlers' effects by index.

    A handler takes and returns a token before its arrays. That token is threaded through every
    call, loop and branch, so that they run as written even where the source left the order open.
    """
    callers = {name for name, function in mlir.functions(module).items() if _calls_host(function)}
    if callers - {mlir.ENTRY}:
        inline.expand_composites(module)
    routed: list[Effect] = []
    for function in filter(_calls_host, mlir.functions(module).values()):
        _thread(mlir.body(function), None, routed)
    return routed


def _calls_host(op: Op) -> bool:
    return any(effect and effect.host for effect in map(effect_of, edits.with_nested(op)))


def _thread(block: Any, token: Value | None, routed: list[Effect]) -> Value:
    """The token that follows all of a block's host calls."""
    token = edits.new_token(block.operations[0].operation) if token is None else token
    for op in filter(_calls_host, mlir.operations(block)):
        if effect := effect_of(op):
            token = _route(op, token, len(routed))
            routed.append(effect)
        elif op.name in edits.CONTROL_FLOW:
            token = _thread_through(op, token, routed)
        else:  # A reducer or the like, whose order of calls is the compiler's to choose.
            for region in op.regions:
                _thread(region.blocks[0], None, routed)
    return token


def _thread_through(op: Op, token: Value, routed: list[Effect]) -> Value:
    """Replace a loop or a branch by one that also returns the token."""
    is_loop = op.name == "stablehlo.while"
    made = ir.Operation.create(
        op.name,
        [*(value.type for value in op.results), token.type],
        [*op.operands, *[token] * is_loop],
        regions=len(op.regions),
        loc=op.location,
        ip=ir.InsertionPoint(op),
    ).operation
    for number, region in enumerate(made.regions):
        op.regions[number].blocks[0].append_to(region)
        block = region.blocks[0]
        start = block.add_argument(token.type, op.location) if is_loop else token
        last, end = _thread(block, start, routed), edits.terminator(block)
        if not (is_loop and number == 0):  # A condition may return only its boolean.
            edits.set_returned(block, [*end.operands, last], end.name)
    *results, token = made.results
    edits.replace(op, results)
    return token


def _route(op: Op, token: Value, index: int) -> Value:
    taken = [leaf for value in op.operands for leaf in tuples.unpack(op, value)]
    ready = edits.new_token(op, [token, *(value for value in taken if is_token(value.type))])
    given = [each for each in leaves(value.type for value in op.results) if not is_token(each)]
    data = [value for value in taken if not is_token(value.type)]
    call = edits.insert(
        op,
        mlir.CUSTOM_CALL,
        [token.type, *given],
        [ready, *data],
        call_target_name='"xla_ffi_python_cpu_callback"',
        has_side_effect="true",
        api_version="4 : i32",
        backend_config=f"{{index = {index} : ui64}}",
    )
    token, *results = call.results
    rest = iter(results)
    edits.replace(op, [_pack(op, value.type, token, rest) for value in op.results])
    return token


def _pack(before: Op, wanted: Type, token: Value, data: Iterator[Value]) -> Value:
    if not mlir.is_tuple(wanted):
        return token if is_token(wanted) else next(data)
    members = [_pack(before, member, token, data) for member in mlir.members(wanted)]
    return edits.insert(before, "stablehlo.tuple", [wanted], members).result
