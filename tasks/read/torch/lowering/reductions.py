"""Ops that combine the elements along axes: sums, extremes, sorts, softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from hloflow.tasks.read.torch.lowering.table import (
    BOOL,
    INDEX,
    RULES,
    Result,
    Value,
    axis,
    convert,
    math_type,
    rule,
)

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> tuple[int, ...]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(axis(dim, x) for dim in listed or range(x.ndim))) if x.ndim else ()


def _widened(x: Value) -> Value:
    return convert(x, math_type(x.dtype))


def _mean(x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[dim] for dim in axes)
    return lax.expand_dims(lax.div(lax.reduce_sum(x, axes), convert(count, x.dtype)), axes)


def _reduction(function: Callable[[Value, tuple[int, ...]], Value]) -> Callable[..., Value]:
    def lower(out: Result, x: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
        return lax.reshape(function(convert(x, out.math), _axes(x, dim)), out.shape)

    return lower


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
RULES.update({name: _reduction(function) for name, function in _REDUCTIONS.items()})


@rule("argmax")
def _argmax(out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return lax.reshape(jnp.argmax(_widened(x), dim), out.shape)


@rule("argmin")
def _argmin(out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return lax.reshape(jnp.argmin(_widened(x), dim), out.shape)


@rule("max.dim")
def _max(out: Result, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [RULES["amax"](out, x, dim), _argmax(out, x, dim)]


@rule("min.dim")
def _min(out: Result, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [RULES["amin"](out, x, dim), _argmin(out, x, dim)]


@rule("var.correction")
def _var(
    out: Result, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Value:
    lost = 1 if correction is None else correction
    return lax.reshape(jnp.var(_widened(x), _axes(x, dim), ddof=lost), out.shape)


@rule("var_mean.correction")
def _var_mean(out: Result, x: Value, dim: Dims = None, **options: Any) -> list[Value]:
    return [_var(out, x, dim, **options), RULES["mean"](out, x, dim)]


@rule("linalg_vector_norm")
def _norm(out: Result, x: Value, ord: float = 2, dim: Dims = None, *_: Any, **__: Any) -> Value:
    norm = jnp.linalg.vector_norm(convert(x, out.math), axis=_axes(x, dim), ord=ord)
    return lax.reshape(norm, out.shape)


@rule("cumsum")
def _cumsum(out: Result, x: Value, dim: int, **_: Any) -> Value:
    return lax.cumsum(convert(x, out.math), axis(dim, x))


@rule("cumprod")
def _cumprod(out: Result, x: Value, dim: int, **_: Any) -> Value:
    return lax.cumprod(convert(x, out.math), axis(dim, x))


@rule("sort")
def _sort(
    out: Result, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    dim, x = axis(dim, x), convert(x, INDEX) if x.dtype == BOOL else _widened(x)
    order = lax.broadcasted_iota(INDEX, x.shape, dim)
    if not descending:
        return list(lax.sort((x, order), dim))
    # Reversing on both sides keeps equal elements in order and puts NaN first, as PyTorch does.
    ascending = lax.sort((lax.rev(x, [dim]), lax.rev(order, [dim])), dim)
    return [lax.rev(part, [dim]) for part in ascending]


@rule("topk")
def _topk(
    out: Result, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    return [lax.slice_in_dim(part, 0, k, axis=axis(dim, x)) for part in _sort(out, x, dim, largest)]


def _less_maximum(x: Value, dim: int) -> Value:
    return lax.sub(x, lax.expand_dims(lax.reduce_max(x, [dim]), [dim]))


@rule("_softmax")
def _softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    dim = axis(dim, x)
    weights = lax.exp(_less_maximum(convert(x, out.math), dim))
    return lax.div(weights, lax.expand_dims(lax.reduce_sum(weights, [dim]), [dim]))


@rule("_log_softmax")
def _log_softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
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
    out: Result, x: Value, shape: Sequence[int], weight: Value, bias: Value, eps: float
) -> list[Value]:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    normal, mean, scale = _standardised(_widened(x), axes, eps)
    return [_affine(normal, weight, bias, axes), mean, scale]


@rule("native_group_norm")
def _group_norm(
    out: Result,
    x: Value,
    weight: Value,
    bias: Value,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Value]:
    normal, mean, scale = _standardised(_widened(x).reshape(batch, groups, -1), [2], eps)
    return [_affine(normal.reshape(out.shape), weight, bias, [1]), mean[..., 0], scale[..., 0]]


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    out: Result,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> list[Value]:
    x = _widened(x)
    normal = (x - _along(x, mean, [1])) * _along(x, lax.rsqrt(_widened(variance) + eps), [1])
    return [_affine(normal, weight, bias, [1]), jnp.zeros(0), jnp.zeros(0)]


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_of_batch(
    out: Result, x: Value, weight: Value, bias: Value, training: bool, momentum: float, eps: float
) -> list[Value]:
    normal, mean, scale = _standardised(_widened(x), [0, *range(2, x.ndim)], eps)
    return [_affine(normal, weight, bias, [1]), mean.ravel(), scale.ravel()]
