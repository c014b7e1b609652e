"""Letting a result take over an argument's memory, so that a KV cache is updated in place."""

from __future__ import annotations

from collections.abc import Mapping

from jaxlib.mlir import ir

from hloflow.ir import editing, mlir
from hloflow.ir.mlir import Module

_ALIAS = "tf.aliasing_output"


def donate(module: Module, results: Mapping[int, int]) -> None:
    """`results` gives, for an argument of `main`, the result that replaces it."""
    main = mlir.functions(module)[mlir.ENTRY]
    attributes = editing.argument_attributes(main)
    for argument, result in results.items():
        attributes[argument][_ALIAS] = ir.Attribute.parse(f"{result} : i32")
    editing.refresh_signature(main, attributes)
