"""Writing the names of `main`'s arguments and results where `names` reads them."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir import ir

from hloflow.ir import editing, mlir
from hloflow.ir.mlir import Module


def label(module: Module, arguments: Sequence[str], results: Sequence[str]) -> None:
    """The names go to the last of each: JAX puts the tokens of its effects first."""
    main = mlir.functions(module)[mlir.ENTRY]
    taken, made = editing.argument_attributes(main), editing.result_attributes(main)
    for listed, names in ((taken, arguments), (made, results)):
        for attributes, name in zip(reversed(listed), reversed(names), strict=False):
            attributes.pop("jax.result_info", None)
            attributes["mhlo.name"] = ir.StringAttr.get(name)
    editing.refresh_signature(main, taken, made)
