"""The table of rules, and the handling of types that they all share.

A rule takes the type of its result, as PyTorch inferred it, and then the op's own arguments.
What it returns is converted to that type, so a rule may compute in a wider one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from jax import lax

from hloflow.spec import dtypes

Value = Any
"""A traced JAX array, a NumPy constant or a Python number."""

DType = np.dtype[Any]
Rule = TypeVar("Rule", bound=Callable[..., Any])

F16: DType = np.dtype("float16")
F32: DType = np.dtype("float32")
BOOL: DType = np.dtype("bool")
INDEX: DType = np.dtype("int32")

RULES: dict[str, Callable[..., Any]] = {}
"""By op (`add`) or, where overloads differ, by overload (`max.dim`)."""

_F16_MAX = float(np.finfo(np.float16).max)


class UnsupportedError(Exception):
    """An op, or a use of one, that has no lowering."""


@dataclass(frozen=True)
class ResultType:
    """The type of an op's result, or of the first of several."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def math(self) -> DType:
        return math_type(self.dtype)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def numpy_type(torch_dtype: object) -> DType:
    return dtypes.named(str(torch_dtype).removeprefix("torch.")).numpy


def is_float(dtype: DType) -> bool:
    return dtypes.named(dtype.name).inexact


def math_type(dtype: DType) -> DType:
    """The type that PyTorch computes in: f32 for the half-precision types."""
    return F32 if dtype.name in dtypes.HALF_PRECISION else dtype


def convert(value: Value, dtype: DType) -> Value:
    """`value` in `dtype`.

    A literal is written in f32 and rounded by an op, so that the program widened to f32 means
    what the model means in f32.
    """
    if isinstance(value, int | float | complex | np.generic | np.ndarray):
        if isinstance(value, np.generic | np.ndarray) and value.dtype == dtype:
            return value
        with np.errstate(over="ignore"):
            value = np.asarray(value).astype(math_type(dtype))
        if dtype == F16 and value.ndim == 0 and abs(value) == _F16_MAX:
            return _largest_f16(float(np.sign(value)))
        return value if value.dtype == dtype else _round(value, dtype)
    return value if value.dtype == dtype else lax.convert_element_type(value, dtype)


def _round(constant: Value, dtype: DType) -> Value:
    # JAX rounds a constant while tracing, unless an op has touched it first.
    flat = lax.reshape(np.reshape(constant, (1, *np.shape(constant))), np.shape(constant))
    return lax.convert_element_type(flat, dtype)


def _largest_f16(sign: float) -> Value:
    """`torch.finfo(float16).max` or `.min`, in a form that becomes f32's own when widened.

    Attention masks rely on a score plus this value being this value, which isn't so for -65504 in
    f32.
    """
    wide = _round(sign * np.finfo(F32).max, F16)
    narrow = _round(np.float32(sign * _F16_MAX), F16)
    return lax.select(lax.is_finite(wide), wide, narrow)


def widened(value: Value) -> Value:
    return convert(value, math_type(value.dtype))


def broadcast(value: Value, shape: Sequence[int]) -> Value:
    if tuple(value.shape) == tuple(shape):
        return value
    return lax.broadcast_in_dim(value, shape, range(len(shape) - value.ndim, len(shape)))


def operands(out: ResultType, *values: Value, dtype: DType | None = None) -> list[Value]:
    """The values at the result's shape, in `dtype` or else the type that it is computed in."""
    dtype = out.math if dtype is None else dtype
    return [broadcast(convert(value, dtype), out.shape) for value in values]


def axis(dim: int, value: Value) -> int:
    return int(dim % max(value.ndim, 1))
