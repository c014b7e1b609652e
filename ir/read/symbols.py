"""Symbolic dimensions: their names, and the shapes that follow once each has a size."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from jax.export import symbolic_shape

from hloflow.ir import mlir
from hloflow.ir.mlir import Module
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError, some
from hloflow.spec.signature import TensorSpec

Symbolic = Sequence[int | str]
"""A shape in which a size may be an expression, such as `2*t + 1`."""

_MOST_ELEMENTS = 1 << 33

_SYMBOL = re.compile(r"\b[^\W\d]\w*\b(?!\()")
_SPECIFICATIONS = re.compile(r"shapes specifications: (.*?)\.(?: Obtained| Please|$)", re.DOTALL)
_SHAPE = re.compile(r"\.shape = \((.*?)\)(?=,\w|$)")
_OUTER_COMMA = re.compile(r",(?![^()]*\))")


def symbolic_shapes(module: Module, arguments: Sequence[TensorSpec]) -> dict[str, Symbolic]:
    """Of the dynamic arguments. JAX lists them in each of its assertions.

    Where none does, a dynamic axis is named by its number: `d0`, `d1` and so on.
    """
    dynamic = [spec for spec in arguments if spec.static_shape is None]
    for op in mlir.find(module.operation, mlir.CUSTOM_CALL) if dynamic else ():
        said = _SPECIFICATIONS.search(str(mlir.attribute(op, "error_message") or ""))
        listed = [
            _OUTER_COMMA.split(each.rstrip(",")) for each in _SHAPE.findall(said[1] if said else "")
        ]
        listed = [shape for shape in listed if any(map(_SYMBOL.search, shape))]
        if [len(shape) for shape in listed] == [len(spec.shape) for spec in dynamic]:
            return {spec.name: shape for spec, shape in zip(dynamic, listed, strict=True)}
    return {
        s.name: [f"d{axis}" if n is None else n for axis, n in enumerate(s.shape)] for s in dynamic
    }


def with_sizes(
    shapes: Mapping[str, Symbolic], sizes: Mapping[str, Sequence[int]], source: str
) -> tuple[dict[str, Shape], dict[str, int]]:
    """The shapes at the last of each dimension's `sizes`, and the sizes that they use."""
    used = sorted(
        {n for own in shapes.values() for size in own for n in _SYMBOL.findall(str(size))}
    )
    if lacking := [name for name in used if name not in sizes]:
        flags = " ".join(f"--size {name}=1,8" for name in lacking)
        raise InputError(
            f"--size doesn't give {some(lacking)}; the symbolic dimensions of {source} are "
            + some(used, 10),
            f"Give each one or more sizes, like {flags}.",
        )

    def fixed(name: str, shape: Symbolic) -> Shape:
        text = _SYMBOL.sub(lambda found: str(sizes[found[0]][-1]), ",".join(map(str, shape)))
        own = tuple(map(int, symbolic_shape(text)))
        if min(own) < 0 or dtypes.byte_size("int8", own) > _MOST_ELEMENTS:
            raise InputError(
                f"with these sizes, {name} of {source} has the shape {list(own)}",
                f"Choose sizes that give it from 0 to {_MOST_ELEMENTS} elements.",
            )
        return own

    return {n: fixed(n, shape) for n, shape in shapes.items()}, {n: sizes[n][-1] for n in used}
