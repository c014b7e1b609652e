"""Ops that make tensors, or move their elements about without looking at them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from hloflow.tasks.sources.read.torch.lowering.table import (
    INDEX,
    RULES,
    ResultType,
    Value,
    axis,
    broadcast,
    convert,
    is_float,
    operands,
    rule,
)

RULES.update(
    expand=lambda out, x, *_, **__: broadcast(x, out.shape),
    permute=lambda out, x, dims: lax.transpose(x, [axis(dim, x) for dim in dims]),
    repeat=lambda out, x, repeats: jnp.tile(x, tuple(repeats)),
    flip=lambda out, x, dims: lax.rev(x, [axis(dim, x) for dim in dims]),
    select=lambda out, x, dim, index: lax.index_in_dim(x, index, axis(dim, x), keepdims=False),
    diagonal=lambda out, x, offset=0, dim1=0, dim2=1: jnp.diagonal(x, offset, dim1, dim2),
    scalar_tensor=lambda out, value, **_: convert(value, out.dtype),
)
RULES["view.dtype"] = lambda out, x, _: jnp.asarray(x).view(out.dtype)


@rule("clone", "alias", "detach", "lift_fresh_copy", "_to_copy", "convert_element_type")
def _same_values(out: ResultType, x: Value, *_: Any, **__: Any) -> Value:
    return x


@rule("copy", "fill", "full", "full_like")
def _filled(out: ResultType, like: Any, source: Value, *_: Any, **__: Any) -> Value:
    return operands(out, source, dtype=out.dtype)[0]


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(out: ResultType, x: Value, *_: Any) -> Value:
    return lax.reshape(x, out.shape)


def _span(x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """The axis and the bounds that a slice's arguments mean."""
    return axis(dim, x), slice(*slice(start, end, step).indices(x.shape[dim]))


@rule("slice")
def _slice(out: ResultType, x: Value, *bounds: Any, **named: Any) -> Value:
    if x.shape == out.shape:
        return x
    dim, span = _span(x, *bounds, **named)
    return lax.slice_in_dim(x, span.start, max(span.start, span.stop), span.step, dim)


@rule("slice_scatter")
def _slice_scatter(out: ResultType, x: Value, source: Value, *bounds: Any, **named: Any) -> Value:
    (dim, span), source = _span(x, *bounds, **named), convert(source, out.dtype)
    if source.shape == x.shape:
        return source
    if span.step == 1:
        return lax.dynamic_update_slice_in_dim(x, source, span.start, dim)
    return jnp.asarray(x).at[(slice(None),) * dim + (span,)].set(source)


@rule("split_with_sizes")
def _split(out: ResultType, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - size, end, axis=axis(dim, x))
        for size, end in zip(sizes, ends, strict=True)
    ]


@rule("cat")
def _cat(out: ResultType, parts: Sequence[Value], dim: int = 0) -> Value:
    # PyTorch lets an empty 1-d tensor stand for nothing, whatever the others' shape.
    kept = [convert(part, out.dtype) for part in parts if part.size]
    return lax.concatenate(kept, axis(dim, out)) if kept else _zeros(out)


@rule("stack")
def _stack(out: ResultType, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(out, [lax.expand_dims(part, [axis(dim, out)]) for part in parts], dim)


@rule("as_strided")
def _as_strided(
    out: ResultType, x: Value, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Value:
    """Only for a contiguous `x`, which the interpreter checks: strides address its memory."""
    if not x.size:
        return _zeros(out)
    positions = lax.full(out.shape, offset or 0, INDEX)
    for dim, step in enumerate(stride):
        positions += lax.broadcasted_iota(INDEX, out.shape, dim) * step
    return jnp.take(lax.reshape(x, (x.size,)), positions, mode="clip")


@rule("unfold")
def _unfold(out: ResultType, x: Value, dim: int, size: int, step: int) -> Value:
    dim = axis(dim, x)
    positions = jnp.arange(out.shape[dim])[:, None] * step + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, positions, dim, mode="clip"), dim + 1, -1)


def _pad_widths(x: Value, pad: Sequence[int]) -> list[tuple[int, int]]:
    last_first = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * int(x.ndim - len(last_first)) + last_first[::-1]


@rule("constant_pad_nd")
def _constant_pad(out: ResultType, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    return lax.pad(x, convert(value, out.dtype), [(*width, 0) for width in _pad_widths(x, pad)])


def _pad_from_edges(mode: str, out: ResultType, x: Value, pad: Sequence[int]) -> Value:
    grown = jnp.pad(x, _pad_widths(x, [max(each, 0) for each in pad]), mode)
    return _constant_pad(out, grown, [min(each, 0) for each in pad]) if min(pad) < 0 else grown


for _rank in (1, 2, 3):
    RULES[f"reflection_pad{_rank}d"] = partial(_pad_from_edges, "reflect")
    RULES[f"replication_pad{_rank}d"] = partial(_pad_from_edges, "edge")


@rule("empty", "empty_strided", "empty_permuted", "empty_like")
def _zeros(out: ResultType, *_: Any, **__: Any) -> Value:
    return lax.full(out.shape, 0, out.dtype)


@rule("arange")
def _arange(out: ResultType, *bounds: float, **_: Any) -> Value:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    if is_float(out.dtype) and not (float(start).is_integer() and float(step).is_integer()):
        # PyTorch computes each element in f64, which accelerators lack.
        return convert(start + step * np.arange(out.shape[0]), out.dtype)
    values = lax.iota(out.math, out.shape[0])
    if step != 1:
        values = lax.mul(values, convert(step, out.math))
    return lax.add(values, convert(start, out.math)) if start else values
