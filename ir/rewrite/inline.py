"""Inlining calls, and branches whose outcome is known.

MLIR's own `inline` pass silently leaves `func.call` alone in JAX's context.
"""

from __future__ import annotations

from collections.abc import Callable

from jaxlib.mlir import ir

from hloflow.ir import edits, limits, mlir, scalars
from hloflow.ir.mlir import Module, Op, callees
from hloflow.spec.errors import InputError

# Shardy finds a shard_map's body again by the name of its call.
_MANUAL_COMPUTATION = "xla.sdy.manual_computation_body"


def callees_first(module: Module, name: str) -> list[str]:
    """The functions that `main` reaches, each after those it uses. Enforces the limits."""
    functions = mlir.functions(module)
    sizes: dict[str, tuple[int, int]] = {}
    path: list[str] = []

    def measure(op: Op, depth: int) -> tuple[int, int]:
        """The ops in `op` once it is inlined, and how deep they nest."""
        if depth > limits.MAX_NESTING:
            raise limits.too_deep(name, "calls and regions", limits.MAX_NESTING)
        count = height = 0
        for block in mlir.blocks(op):
            for inner in mlir.operations(block):
                parts = [visit(callee, depth + 1) for callee in callees(inner)]
                if len(inner.regions):
                    parts.append(measure(inner, depth + 1))
                count += 1
                for inner_count, inner_height in parts:
                    count += inner_count
                    height = max(height, inner_height + 1)
        if count > limits.MAX_OPS:
            raise limits.too_many_ops(name, " once its calls are inlined")
        if depth + height > limits.MAX_NESTING:
            raise limits.too_deep(name, "calls and regions", limits.MAX_NESTING)
        return count, height

    def visit(key: str, depth: int) -> tuple[int, int]:
        if key in path or key not in functions:
            cause = "calls itself" if key in path else "is used, but isn't defined"
            raise InputError(
                f"the function {key} of {name} {cause}, which XLA can't compile",
                "Export one whole module, with stablehlo.while in place of recursion.",
            )
        if key not in sizes:
            path.append(key)
            sizes[key] = measure(functions[key], depth)
            path.pop()
        return sizes[key]

    visit(mlir.ENTRY, 0)
    return list(sizes)


def inline_calls(module: Module) -> None:
    """Leave only `main` and the functions that composites and custom calls refer to."""
    functions = mlir.functions(module)
    calling = {key for key, function in functions.items() if _calls(function)}
    pending, kept = [mlir.ENTRY], {mlir.ENTRY}
    while pending:
        function = functions[pending.pop()]
        calls = _calls(function)
        while calls:
            call = calls.pop()
            callee = call.attributes["callee"].value
            copy = functions[callee].clone(ip=False).operation
            if callee in calling:
                calls += _calls(copy)
            for argument, operand in zip(mlir.body(copy).arguments, call.operands, strict=True):
                argument.replace_all_uses_with(operand)
            _splice(copy.regions[0], call)
            copy.erase()
        used = {callee for op in mlir.walk(function) for callee in callees(op)} - kept
        kept |= used
        pending += sorted(used)
    mlir.run_passes(module, "symbol-dce")


def expand_composites(module: Module, wanted: Callable[[str], bool] = lambda _: True) -> None:
    """Replace each composite whose name is `wanted` by its decomposition, and inline all calls."""
    for op in mlir.find(module.operation, "stablehlo.composite"):
        if wanted(mlir.attribute(op, "name")):
            results, callee = [v.type for v in op.results], op.attributes["decomposition"]
            call = edits.insert(op, "func.call", results, op.operands, callee=callee)
            edits.replace(op, call.results)
    inline_calls(module)


def _calls(function: Op) -> list[Op]:
    calls = mlir.find(function, "func.call")
    return [op for op in calls if _MANUAL_COMPUTATION not in op.attributes["callee"].value]


def _splice(region: ir.Region, op: Op) -> None:
    """Replace `op` by a region's ops."""
    *inner, last = mlir.operations(region.blocks[0])
    for moved in inner:
        moved.move_before(op)
    edits.replace(op, list(last.operands))


def inline_known_branches(op: Op) -> None:
    """Keep only the branch that a constant selects, such as the chosen platform's."""
    for block in mlir.blocks(op):
        for inner in mlir.operations(block):
            if not len(inner.regions):
                continue
            inline_known_branches(inner)
            if inner.name == "stablehlo.case":
                index = scalars.Scalars().value(inner.operands[0])
                if index is not None:
                    last = len(inner.regions) - 1
                    _splice(inner.regions[index if 0 <= index < last else last], inner)


def merge_equal_functions(module: Module, order: list[str]) -> None:
    """Give composites with equal bodies one decomposition, so that their layers are equal."""
    functions = mlir.functions(module)
    first_with_text: dict[str, str] = {}
    merged: dict[str, str] = {}
    for key in (key for key in order if key in functions and len(functions) > 1):
        for op in mlir.walk(functions[key]):
            symbols = [ir.FlatSymbolRefAttr.get(merged[callee]) for callee in callees(op)]
            if op.name == "stablehlo.composite":
                op.attributes["decomposition"] = symbols[0]
            elif symbols and op.name == "stablehlo.custom_call":
                op.attributes["called_computations"] = ir.ArrayAttr.get(symbols)
        merged[key] = key
        if key != mlir.ENTRY:
            copy = functions[key].clone(ip=False).operation
            copy.attributes["sym_name"] = ir.StringAttr.get("unnamed")
            text = copy.get_asm(print_generic_op_form=True, use_local_scope=True)
            merged[key] = first_with_text.setdefault(text, key)
    mlir.run_passes(module, "symbol-dce")
