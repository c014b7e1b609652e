"""Hiding ops from XLA's optimiser behind opaque calls, and putting them back afterwards."""

from __future__ import annotations

from dataclasses import dataclass, field

from jaxlib.mlir import ir

from hloflow.ir import editing, effects, graph, mlir
from hloflow.ir.mlir import Module, Op, Value, callees
from hloflow.ir.rewrite import inline

_CALL, _PREFIX = "stablehlo.custom_call", "hloflow.shielded."
# HLO has no composites, and prints custom calls otherwise. The CPU's simplifier rewrites the rest
# into forms that suit only itself, such as a reduce as a tree of windows.
_SHIELDED = graph.op_names("composite custom_call reduce gather scatter")


@dataclass
class Shields:
    """The hidden ops, each as a function of what it uses."""

    functions: list[Op] = field(default_factory=list)
    symbols: list[Op] = field(default_factory=list)
    """The functions that they refer to."""


def shield(module: Module) -> Shields:
    """Equal ops get equal calls, so they are still merged, and dropped when unused.

    An op of `main` with an effect anywhere in it is hidden whole, and a token of ours chains
    those calls, so that XLA can neither drop, merge nor reorder them.
    """
    functions = mlir.functions(module)
    main, shields, numbers = functions.pop(mlir.ENTRY), Shields(), dict[str, int]()

    def reaches_effect(op: Op) -> bool:
        return any(
            graph.has_effect(inner)
            or effects.effect_of(inner)
            or any(reaches_effect(functions[name]) for name in callees(inner))
            for inner in editing.with_nested(op)
        )

    def hide(op: Op, chain: list[Value]) -> list[Value]:
        free = editing.free_values(op)
        function = _as_function(op, free)
        text = function.get_asm(print_generic_op_form=True, use_local_scope=True)
        if (number := numbers.setdefault(text, len(numbers))) == len(shields.functions):
            shields.functions.append(function)
        count, types = len(op.results), [value.type for value in (*op.results, *chain)]
        call = editing.insert(op, _CALL, types, [*free, *chain])
        make_opaque(call, f"{_PREFIX}{number}", effect=bool(chain))
        editing.replace(op, list(call.results)[:count])
        return list(call.results)[count:]

    def visit(op: Op) -> None:
        if op.name in _SHIELDED:
            hide(op, [])
        elif op.name in editing.CONTROL_FLOW:
            for inner in [i for region in op.regions for i in mlir.operations(region.blocks[0])]:
                visit(inner)

    chain: list[Value] = []
    for op in mlir.operations(mlir.body(main)):
        if reaches_effect(op):
            chain = hide(op, chain or [editing.new_token(op)])
        else:
            visit(op)
    shields.symbols = [function.detach_from_parent() for function in functions.values()]
    return shields


def make_opaque(call: Op, target: str, *, effect: bool) -> None:
    call.attributes["call_target_name"] = ir.StringAttr.get(target)
    call.attributes["has_side_effect"] = ir.BoolAttr.get(effect)


def _as_function(op: Op, free: list[Value]) -> Op:
    name = {"sym_name": ir.StringAttr.get("shielded")}
    function = ir.Operation.create("func.func", attributes=name, regions=1, ip=False).operation
    block = function.regions[0].blocks.append(*(value.type for value in free))
    point = ir.InsertionPoint(block)
    copy = editing.clone(op, point, dict(zip(free, block.arguments, strict=True)))
    ir.Operation.create("func.return", operands=list(copy.results), ip=point)
    editing.refresh_signature(function, [])
    return function


def restore(module: Module, shields: Shields) -> None:
    """Put the hidden ops back in what XLA made of the module, and drop XLA's own attributes."""
    inline.inline_calls(module)
    for name in list(module.operation.attributes):
        del module.operation.attributes[name]
    for op in list(mlir.walk(module.operation)):
        for name in [n for n in op.attributes if n.startswith(("mhlo.", "xla_", "result_layout"))]:
            del op.attributes[name]
    for call in [op for op in mlir.walk(module.operation) if op.name == _CALL]:
        target = call.attributes["call_target_name"].value
        if not target.startswith(_PREFIX):
            continue
        block = mlir.body(shields.functions[int(target.removeprefix(_PREFIX))])
        operands, count = list(call.operands), len(block.arguments)
        values = dict(zip(block.arguments, operands[:count], strict=True))
        copy = editing.clone(mlir.operations(block)[0], ir.InsertionPoint(call), values)
        results = [*copy.results, *operands[count:]]
        if [value.type for value in results] != [value.type for value in call.results]:
            results = editing.insert(call, "stablehlo.tuple", [call.result.type], results).results
        editing.replace(call, results)
    for symbol in shields.symbols:
        symbol.clone(ip=ir.InsertionPoint(module.body))
