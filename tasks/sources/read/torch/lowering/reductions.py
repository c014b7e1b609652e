"""Ops that combine the elements along axes: sums, extremes, sorts, softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from hloflow.tasks.sources.read.torch.lowering.table import (
    BOOL,
    INDEX,
    RULES,
    ResultType,
    Value,
    axis,
    convert,
    rule,
    widened,
)

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> tuple[int, ...]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(axis(dim, x) for dim in listed or range(x.ndim))) if x.ndim else ()


def _mean(x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[dim] for dim in axes)
    return lax.expand_dims(lax.div(lax.reduce_sum(x, axes), convert(count, x.dtype)), axes)


def _reduce(how: Any, out: ResultType, x: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
    return lax.reshape(how(convert(x, out.math), _axes(x, dim)), out.shape)


def _position(
    how: Any, out: ResultType, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    return lax.reshape(how(widened(x), dim), out.shape)


def _extreme(name: str, out: ResultType, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [RULES[f"a{name}"](out, x, dim), RULES[f"arg{name}"](out, x, dim)]


def _running(how: Any, out: ResultType, x: Value, dim: int, **_: Any) -> Value:
    return how(convert(x, out.math), axis(dim, x))


_REDUCTIONS: dict[str, Callable[[Value, tuple[int, ...]], Value]] = {
    "sum": lax.reduce_sum,
    "prod": lax.reduce_prod,
    "mean": _mean,
    "amax": jnp.max,
    "amin": jnp.min,
    "max.default": jnp.max,
    "min.default": jnp.min,
    "any": jnp.any,
    "all": jnp.all,
}
RULES.update({name: partial(_reduce, function) for name, function in _REDUCTIONS.items()})
RULES.update({f"{name}.dim": partial(_extreme, name) for name in ("max", "min")})
RULES.update(argmax=partial(_position, jnp.argmax), argmin=partial(_position, jnp.argmin))
RULES.update(cumsum=partial(_running, lax.cumsum), cumprod=partial(_running, lax.cumprod))


def _running_extreme(beats: Any, out: ResultType, x: Value, dim: int) -> list[Value]:
    """The last of equal elements wins, and so does any NaN."""

    def later(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        wins = beats(b[0], a[0]) | lax.ne(b[0], b[0])
        return lax.select(wins, b[0], a[0]), lax.select(wins, b[1], a[1])

    order = lax.broadcasted_iota(INDEX, x.shape, axis(dim, x))
    return list(lax.associative_scan(later, (x, order), axis=axis(dim, x)))


RULES.update(cummax=partial(_running_extreme, lax.ge), cummin=partial(_running_extreme, lax.le))


@rule("var.correction")
def _var(
    out: ResultType,
    x: Value,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Value:
    lost = 1 if correction is None else correction
    return lax.reshape(jnp.var(widened(x), _axes(x, dim), ddof=lost), out.shape)


@rule("var_mean.correction")
def _var_mean(out: ResultType, x: Value, dim: Dims = None, **options: Any) -> list[Value]:
    return [_var(out, x, dim, **options), RULES["mean"](out, x, dim)]


@rule("linalg_vector_norm")
def _norm(out: ResultType, x: Value, ord: float = 2, dim: Dims = None, *_: Any, **__: Any) -> Value:
    return _reduce(lambda x, axes: jnp.linalg.vector_norm(x, axis=axes, ord=ord), out, x, dim)


@rule("sort")
def _sort(
    out: ResultType, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    dim, x = axis(dim, x), convert(x, INDEX) if x.dtype == BOOL else widened(x)
    order = lax.broadcasted_iota(INDEX, x.shape, dim)
    if not descending:
        return list(lax.sort((x, order), dim))
    # Reversing on both sides keeps equal elements in order and puts NaN first, as PyTorch does.
    ascending = lax.sort((lax.rev(x, [dim]), lax.rev(order, [dim])), dim)
    return [lax.rev(part, [dim]) for part in ascending]


@rule("topk")
def _topk(
    out: ResultType, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    return [lax.slice_in_dim(part, 0, k, axis=axis(dim, x)) for part in _sort(out, x, dim, largest)]


def _less_maximum(x: Value, dim: int) -> Value:
    return lax.sub(x, lax.expand_dims(lax.reduce_max(x, [dim]), [dim]))


@rule("_softmax")
def _softmax(out: ResultType, x: Value, dim: int, half_to_float: bool) -> Value:
    dim = axis(dim, x)
    weights = lax.exp(_less_maximum(convert(x, out.math), dim))
    return lax.div(weights, lax.expand_dims(lax.reduce_sum(weights, [dim]), [dim]))


@rule("_log_softmax")
def _log_softmax(out: ResultType, x: Value, dim: int, half_to_float: bool) -> Value:
    dim = axis(dim, x)
    shifted = _less_maximum(convert(x, out.math), dim)
    return shifted - lax.expand_dims(lax.log(lax.reduce_sum(lax.exp(shifted), [dim])), [dim])


def _standardised(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    mean = _mean(x, axes)
    centred = lax.sub(x, mean)
    scale = lax.rsqrt(_mean(lax.mul(centred, centred), axes) + eps)
    return lax.mul(centred, scale), mean, scale


def _along(x: Value, value: Value, dims: Sequence[int]) -> Value:
    return lax.broadcast_in_dim(convert(value, x.dtype), x.shape, dims)


def _affine(x: Value, weight: Value | None, bias: Value | None, dims: Sequence[int]) -> Value:
    if weight is not None:
        x = lax.mul(x, _along(x, weight, dims))
    return x if bias is None else lax.add(x, _along(x, bias, dims))


@rule("native_layer_norm")
def _layer_norm(
    out: ResultType, x: Value, shape: Sequence[int], weight: Value, bias: Value, eps: float
) -> list[Value]:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    normal, mean, scale = _standardised(widened(x), axes, eps)
    return [_affine(normal, weight, bias, axes), mean, scale]


@rule("native_group_norm")
def _group_norm(out: ResultType, x: Value, weight: Value, bias: Value, *sizes: Any) -> list[Value]:
    batch, channels, area, groups, eps = sizes
    grouped = widened(x).reshape(batch, groups, channels // groups * area)
    normal, mean, scale = _standardised(grouped, [2], eps)
    return [_affine(normal.reshape(out.shape), weight, bias, [1]), mean[..., 0], scale[..., 0]]


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    out: ResultType, x: Value, weight: Value, bias: Value, *running: Any
) -> list[Value]:
    x, (mean, variance, _, eps) = widened(x), running
    normal = (x - _along(x, mean, [1])) * _along(x, lax.rsqrt(widened(variance) + eps), [1])
    return [_affine(normal, weight, bias, [1]), jnp.zeros(0), jnp.zeros(0)]


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_of_batch(
    out: ResultType,
    x: Value,
    weight: Value,
    bias: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    normal, mean, scale = _standardised(widened(x), [0, *range(2, x.ndim)], eps)
    return [_affine(normal, weight, bias, [1]), mean.ravel(), scale.ravel()]
