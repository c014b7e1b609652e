"""Naming the ops of `main`, so that a reference can report what each of them computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir

from hloflow.ir import editing, mlir
from hloflow.ir.mlir import Op
from hloflow.spec.wiring import Operand


def name_ops(main: Op) -> None:
    for position, op in enumerate(mlir.operations(mlir.body(main))[:-1]):
        op.attributes[editing.PROBE] = ir.StringAttr.get(f"op{position}")


def store_weights_as(
    main: Op, arguments: Sequence[Operand], stored: Mapping[str, str]
) -> dict[str, tuple[Operand, str]]:
    """Give weights' arguments the type they are stored in, converted back just before first use.

    Returns each new op's probe, with the weight that it converts and the type that results.
    """
    block = mlir.body(main)
    waiting = {}
    for position, (value, operand) in enumerate(zip(block.arguments, arguments, strict=True)):
        typed = editing.static_type(value.type)
        if operand.kind == "weight" and typed and typed[0] != stored[operand.name]:
            waiting[value] = f"weight{position}", operand, typed
    probes = {}
    for op in mlir.operations(block) if waiting else ():
        for value in editing.free_values(op):
            if value in waiting and f"{waiting[value][0]}#0" not in probes:
                name, operand, typed = waiting[value]
                convert = editing.insert(op, "stablehlo.convert", [value.type], [value])
                convert.attributes[editing.PROBE] = ir.StringAttr.get(name)
                value.replace_all_uses_except(convert.result, convert)
                probes[f"{name}#0"] = operand, typed[0]
    for value, (_, operand, typed) in waiting.items():
        value.set_type(mlir.tensor_type(stored[operand.name], typed[1]))
    editing.refresh_signature(main)
    return probes
