"""Ops that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from hloflow.tasks.sources.read.torch.lowering.table import (
    BOOL,
    RULES,
    DType,
    ResultType,
    Value,
    is_float,
    numpy_type,
    operands,
    rule,
    widened,
)

_SAME_IN_LAX = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"),
    *("tanh", "atan2", "erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "lgamma"),
    *("digamma", "neg", "rsqrt", "sqrt", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
)

_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: getattr(lax, name) for name in _SAME_IN_LAX},
    "ceil": jnp.ceil,
    "floor": jnp.floor,
    "trunc": jnp.trunc,
    "round.default": jnp.round,
    "sign": lambda x: x if x.dtype == BOOL else jnp.where(lax.eq(x, x), jnp.sign(x), 0),
    "erfinv": lax.erf_inv,
    "log2": jnp.log2,
    "log10": jnp.log10,
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lax.logistic,
    "silu": lambda x: lax.mul(x, lax.logistic(x)),
    "relu": lambda x: lax.max(x, lax.full_like(x, 0)),
    "mul": lambda x, y: lax.bitwise_and(x, y) if x.dtype == BOOL else lax.mul(x, y),
    "maximum": lax.max,
    "minimum": lax.min,
    "fmax": jnp.fmax,
    "fmin": jnp.fmin,
    "fmod": lax.rem,
    "remainder": jnp.remainder,
    "floor_divide": jnp.floor_divide,
    "hypot": jnp.hypot,
    "copysign": jnp.copysign,
    "logaddexp": jnp.logaddexp,
    "bitwise_left_shift": jnp.left_shift,
    "bitwise_right_shift": jnp.right_shift,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "logical_and": lax.bitwise_and,
    "logical_or": lax.bitwise_or,
    "logical_xor": lax.bitwise_xor,
    "logical_not": lax.bitwise_not,
}

_TESTS: dict[str, Callable[..., Value]] = {
    **{name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": jnp.isnan,
    "isinf": jnp.isinf,
    "signbit": jnp.signbit,
}


def _common_type(values: tuple[Value, ...]) -> DType:
    """PyTorch's promotion, in which numbers and 0-d tensors count for less than tensors."""
    stand_ins = [
        torch.empty((1,) * min(v.ndim, 1), dtype=getattr(torch, v.dtype.name), device="meta")
        if hasattr(v, "dtype")
        else v
        for v in values
    ]
    return numpy_type(torch.result_type(stand_ins[0], stand_ins[-1]))


def _arithmetic(function: Callable[..., Value], out: ResultType, *values: Value) -> Value:
    return function(*operands(out, *values))


def _test(function: Callable[..., Value], out: ResultType, *values: Value) -> Value:
    return function(*operands(out, *values, dtype=_common_type(values)))


RULES.update({name: partial(_arithmetic, function) for name, function in _ARITHMETIC.items()})
RULES.update({name: partial(_test, function) for name, function in _TESTS.items()})


@rule("add")
def _add(out: ResultType, x: Value, y: Value, alpha: Any = 1) -> Value:
    x, y = operands(out, x, y)
    if out.dtype == BOOL:
        return lax.bitwise_or(x, y)
    return lax.add(x, y if alpha == 1 else y * alpha)


@rule("sub")
def _sub(out: ResultType, x: Value, y: Value, alpha: Any = 1) -> Value:
    x, y = operands(out, x, y)
    return lax.sub(x, y if alpha == 1 else y * alpha)


@rule("div")
def _div(out: ResultType, x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    x, y = operands(out, x, y)
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(lax.div(x, y)) if rounding_mode == "trunc" else lax.div(x, y)


@rule("pow")
def _pow(out: ResultType, x: Value, y: Value) -> Value:
    base, exponent = operands(out, x, y)
    if isinstance(y, int | float):
        if float(y).is_integer() and abs(y) <= 8:
            return lax.integer_pow(base, int(y))
        if abs(y) == 0.5:
            return lax.sqrt(base) if y > 0 else lax.rsqrt(base)
    if is_float(out.dtype):
        return lax.pow(base, exponent)
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, jnp.power(base, abs(exponent)))


@rule("where.self")
def _where(out: ResultType, condition: Value, x: Value, y: Value) -> Value:
    return lax.select(*operands(out, condition, dtype=BOOL), *operands(out, x, y, dtype=out.dtype))


@rule("clamp")
def _clamp(out: ResultType, x: Value, min: Value = None, max: Value = None) -> Value:
    [x] = operands(out, x, dtype=out.dtype)
    if min is not None:
        x = lax.max(x, *operands(out, min, dtype=out.dtype))
    return x if max is None else lax.min(x, *operands(out, max, dtype=out.dtype))


@rule("leaky_relu")
def _leaky_relu(out: ResultType, x: Value, negative_slope: float = 0.01) -> Value:
    x, zero, slope = operands(out, x, 0, negative_slope)
    return lax.select(lax.gt(x, zero), x, lax.mul(x, slope))


@rule("elu")
def _elu(
    out: ResultType, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> Value:
    [x] = operands(out, x)
    return lax.select(x > 0, x * scale, lax.expm1(x * input_scale) * (alpha * scale))


@rule("gelu")
def _gelu(out: ResultType, x: Value, approximate: str = "none") -> Value:
    [x] = operands(out, x)
    if approximate == "tanh":
        return 0.5 * x * (1 + lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@rule("complex")
def _complex(out: ResultType, real: Value, imaginary: Value) -> Value:
    return lax.complex(*operands(out, real, imaginary, dtype=real.dtype))


RULES.update(
    abs=lambda out, x: jnp.abs(widened(x)),
    masked_fill=lambda out, x, mask, value: _where(out, mask, value, x),
    hardtanh=lambda out, x, min_val=-1, max_val=1: _clamp(out, x, min_val, max_val),
    polar=lambda out, length, angle: _complex(
        out, length * lax.cos(angle), length * lax.sin(angle)
    ),
    view_as_complex=lambda out, x: lax.complex(x[..., 0], x[..., 1]),
    view_as_real=lambda out, x: jnp.stack([lax.real(x), lax.imag(x)], -1),
    _conj=lambda out, x: lax.conj(x) if np.issubdtype(x.dtype, np.complexfloating) else x,
)
