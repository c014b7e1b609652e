"""Tokens at a program's edge."""

from __future__ import annotations

from jaxlib.mlir import ir

from hloflow.ir import mlir
from hloflow.ir.mlir import Module


def return_tokens_as_arrays(module: Module) -> None:
    """Where `main` returns several tokens, return empty arrays in their place.

    XLA's CPU client aborts when two results turn out to be one token. Nothing is lost: a token
    holds no data, ops with effects stay whether or not it is returned, and calls run in order.
    """
    main = mlir.functions(module).get(mlir.ENTRY)
    if main is None:
        return
    block = mlir.body(main)
    end = block.operations[len(block.operations) - 1].operation
    tokens = [i for i, value in enumerate(end.operands) if mlir.is_token(value.type)]
    if len(tokens) > 1:
        empty = {"value": ir.Attribute.parse("dense<> : tensor<0xi1>")}
        for index in tokens:
            end.operands[index] = ir.Operation.create(
                "stablehlo.constant", [empty["value"].type], [], empty, ip=ir.InsertionPoint(end)
            ).result
        mlir.set_signature(main, [a.type for a in block.arguments], [v.type for v in end.operands])
