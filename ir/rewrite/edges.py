"""Changes to what `main` takes and returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir

from hloflow.ir import constants, edits, mlir
from hloflow.ir.mlir import Module, Op
from hloflow.spec.wiring import Operand


def donate(module: Module, results: Mapping[int, int]) -> None:
    """Let results take over their arguments' memory, so that a KV cache is updated in place.

    `results` gives, for an argument of `main`, the result that replaces it.
    """
    main = mlir.main(module)
    attributes = edits.argument_attributes(main)
    for argument, result in results.items():
        attributes[argument]["tf.aliasing_output"] = ir.Attribute.parse(f"{result} : i32")
    edits.refresh_signature(main, attributes)


def label(module: Module, arguments: Sequence[str], results: Sequence[str]) -> None:
    """Name the last arguments and results, where `names` reads them: JAX puts its tokens first."""
    main = mlir.main(module)
    taken, made = edits.argument_attributes(main), edits.result_attributes(main)
    for listed, names in ((taken, arguments), (made, results)):
        for attributes, name in zip(reversed(listed), reversed(names), strict=False):
            attributes.pop("jax.result_info", None)
            attributes["mhlo.name"] = ir.StringAttr.get(name)
    edits.refresh_signature(main, taken, made)


def return_tokens_as_arrays(module: Module) -> None:
    """Where `main` returns several tokens, return empty arrays in their place.

    XLA's CPU client aborts when two results turn out to be one token. Nothing is lost: a token
    holds no data, ops with effects stay whether or not it is returned, and calls run in order.
    """
    main = mlir.functions(module).get(mlir.ENTRY)
    if main is None:
        return
    end = edits.terminator(mlir.body(main))
    tokens = [i for i, value in enumerate(end.operands) if mlir.is_token(value.type)]
    if len(tokens) > 1:
        for index in tokens:
            end.operands[index] = constants.insert_constant(end, "dense<> : tensor<0xi1>").result
        edits.refresh_signature(main)


def store_weights_as(
    main: Op, arguments: Sequence[Operand], stored: Mapping[str, str]
) -> dict[str, tuple[Operand, str]]:
    """Give weights' arguments the type they are stored in, converted back just before first use.

    Returns each new op's probe, with the weight that it converts and the type that results.
    """
    block = mlir.body(main)
    waiting = {}
    for position, (value, operand) in enumerate(zip(block.arguments, arguments, strict=True)):
        typed = mlir.static_type(value.type)
        if operand.kind == "weight" and typed and typed[0] != stored[operand.name]:
            narrow = mlir.tensor_type(stored[operand.name], typed[1])
            waiting[value] = f"weight{position}", operand, typed[0], narrow
    probes = {}
    for op in mlir.operations(block) if waiting else ():
        for value in edits.free_values(op):
            if value in waiting:
                name, operand, dtype, narrow = waiting.pop(value)
                convert = edits.change_type(value, narrow, ir.InsertionPoint(op), op.location)
                convert.attributes[edits.PROBE] = ir.StringAttr.get(name)
                probes[f"{name}#0"] = operand, dtype
    for unused, (*_, narrow) in waiting.items():
        unused.set_type(narrow)
    edits.refresh_signature(main)
    return probes
