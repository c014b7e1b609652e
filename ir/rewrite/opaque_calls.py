"""Hiding ops from XLA's optimiser behind opaque calls, and putting them back afterwards."""

from __future__ import annotations

from dataclasses import dataclass, field

from jaxlib.mlir import ir

from hloflow.ir import edits, effects, graph, mlir
from hloflow.ir.mlir import Module, Op, Value
from hloflow.ir.rewrite import inline

_PREFIX = "hloflow.shielded."
# HLO has no composites, and prints custom calls otherwise. The CPU's simplifier rewrites the rest
# into forms that suit only itself, such as a reduce as a tree of windows.
_SHIELDED = graph.op_names("composite custom_call reduce gather scatter")
_XLAS_OWN = ("mhlo.", "xla_", "result_layout")


@dataclass
class Shields:
    """The hidden ops, each as a module whose `main` takes what it uses."""

    modules: list[Module] = field(default_factory=list)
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
        inner = mlir.reached(edits.with_nested(op), functions)
        return any(graph.has_effect(each) or effects.effect_of(each) for each in inner)

    def hide(op: Op, chain: list[Value]) -> list[Value]:
        free = edits.free_values(op)
        alone = edits.module_of([op], free, op.results)
        text = alone.operation.get_asm(print_generic_op_form=True, use_local_scope=True)
        if (number := numbers.setdefault(text, len(numbers))) == len(shields.modules):
            shields.modules.append(alone)
        count, types = len(op.results), [value.type for value in (*op.results, *chain)]
        call = edits.insert(op, mlir.CUSTOM_CALL, types, [*free, *chain])
        make_opaque(call, f"{_PREFIX}{number}", effect=bool(chain))
        edits.replace(op, list(call.results)[:count])
        return list(call.results)[count:]

    def visit(op: Op) -> None:
        if op.name in _SHIELDED:
            hide(op, [])
        elif op.name in edits.CONTROL_FLOW:
            for inner in [i for region in op.regions for i in mlir.operations(region.blocks[0])]:
                visit(inner)

    chain: list[Value] = []
    for op in mlir.operations(mlir.body(main)):
        if reaches_effect(op):
            chain = hide(op, chain or [edits.new_token(op)])
        else:
            visit(op)
    shields.symbols = [function.detach_from_parent() for function in functions.values()]
    return shields


def make_opaque(call: Op, target: str, *, effect: bool) -> None:
    call.attributes["call_target_name"] = ir.StringAttr.get(target)
    call.attributes["has_side_effect"] = ir.BoolAttr.get(effect)


def restore(module: Module, shields: Shields) -> None:
    """Put the hidden ops back in what XLA made of the module, and drop XLA's own attributes."""
    inline.inline_calls(module)
    edits.discard(module.operation, *module.operation.attributes)
    for op in mlir.walk(module.operation):
        edits.discard(op, *(name for name in op.attributes if name.startswith(_XLAS_OWN)))
    for call in mlir.find(module.operation, mlir.CUSTOM_CALL):
        if not (target := mlir.call_target(call)).startswith(_PREFIX):
            continue
        block = mlir.main_block(shields.modules[int(target.removeprefix(_PREFIX))])
        operands, count = list(call.operands), len(block.arguments)
        values = dict(zip(block.arguments, operands[:count], strict=True))
        copy = edits.clone(mlir.operations(block)[0], ir.InsertionPoint(call), values)
        results = [*copy.results, *operands[count:]]
        if [value.type for value in results] != [value.type for value in call.results]:
            results = edits.insert(call, "stablehlo.tuple", [call.result.type], results).results
        edits.replace(call, results)
    for symbol in shields.symbols:
        symbol.clone(ip=ir.InsertionPoint(module.body))
