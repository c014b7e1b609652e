"""Ops that make tensors, or move their elements about without looking at them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from hloflow.tasks.read.torch.lowering.table import (
    INDEX,
    Result,
    UnsupportedError,
    Value,
    axis,
    broadcast,
    convert,
    is_float,
    operands,
    rule,
)


@rule("clone", "alias", "detach", "lift_fresh_copy", "_to_copy", "convert_element_type")
def _same_values(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return x


@rule("copy", "fill")
def _copy(out: Result, _: Value, source: Value, non_blocking: bool = False) -> Value:
    return operands(out, source, dtype=out.dtype)[0]


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return lax.reshape(x, out.shape)


@rule("view.dtype")
def _bitcast(out: Result, x: Value, _: Any) -> Value:
    return jnp.asarray(x).view(out.dtype)


@rule("expand")
def _expand(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return broadcast(x, out.shape)


@rule("permute")
def _permute(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return lax.transpose(x, [axis(dim, x) for dim in dims])


@rule("repeat")
def _repeat(out: Result, x: Value, repeats: Sequence[int]) -> Value:
    return jnp.tile(x, tuple(repeats))


@rule("flip")
def _flip(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return lax.rev(x, [axis(dim, x) for dim in dims])


@rule("slice")
def _slice(
    out: Result,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    if x.shape == out.shape:
        return x
    first, last, _ = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, first, max(first, last), step, axis(dim, x))


@rule("select")
def _select(out: Result, x: Value, dim: int, index: int) -> Value:
    return lax.index_in_dim(x, index, axis(dim, x), keepdims=False)


@rule("split_with_sizes")
def _split(out: Result, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - size, end, axis=axis(dim, x))
        for size, end in zip(sizes, ends, strict=True)
    ]


@rule("cat")
def _cat(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    # PyTorch lets an empty 1-d tensor stand for nothing, whatever the others' shape.
    kept = [convert(part, out.dtype) for part in parts if part.size]
    return lax.concatenate(kept, axis(dim, out)) if kept else _zeros(out)


@rule("stack")
def _stack(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(out, [lax.expand_dims(part, [axis(dim, out)]) for part in parts], dim)


@rule("diagonal")
def _diagonal(out: Result, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return jnp.diagonal(x, offset, dim1, dim2)


@rule("as_strided")
def _as_strided(
    out: Result, x: Value, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Value:
    """Only for a contiguous `x`, which the interpreter checks: strides address its memory."""
    positions = lax.full(out.shape, offset or 0, INDEX)
    for dim, step in enumerate(stride):
        positions += lax.broadcasted_iota(INDEX, out.shape, dim) * step
    return jnp.take(lax.reshape(x, (x.size,)), positions, mode="clip")


@rule("unfold")
def _unfold(out: Result, x: Value, dim: int, size: int, step: int) -> Value:
    dim = axis(dim, x)
    positions = jnp.arange(out.shape[dim])[:, None] * step + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, positions, dim, mode="clip"), dim + 1, -1)


def _pad_widths(x: Value, pad: Sequence[int]) -> list[tuple[int, int]]:
    last_first = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * int(x.ndim - len(last_first)) + last_first[::-1]


@rule("constant_pad_nd")
def _constant_pad(out: Result, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    return lax.pad(x, convert(value, out.dtype), [(*width, 0) for width in _pad_widths(x, pad)])


def _pad_from_edges(x: Value, pad: Sequence[int], mode: str) -> Value:
    if min(pad) < 0:
        raise UnsupportedError("negative padding")
    return jnp.pad(x, _pad_widths(x, pad), mode)


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def _reflection_pad(out: Result, x: Value, pad: Sequence[int]) -> Value:
    return _pad_from_edges(x, pad, "reflect")


@rule("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _replication_pad(out: Result, x: Value, pad: Sequence[int]) -> Value:
    return _pad_from_edges(x, pad, "edge")


@rule("full", "full_like")
def _full(out: Result, _: Any, value: Value, **__: Any) -> Value:
    return operands(out, value, dtype=out.dtype)[0]


@rule("scalar_tensor")
def _scalar(out: Result, value: Value, **_: Any) -> Value:
    return convert(value, out.dtype)


@rule("empty", "empty_strided", "empty_permuted", "empty_like")
def _zeros(out: Result, *_: Any, **__: Any) -> Value:
    return lax.full(out.shape, 0, out.dtype)


@rule("arange")
def _arange(out: Result, *bounds: float, **_: Any) -> Value:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    if is_float(out.dtype) and not (float(start).is_integer() and float(step).is_integer()):
        # PyTorch computes each element in f64, which accelerators lack.
        return convert(start + step * np.arange(out.shape[0]), out.dtype)
    values = lax.iota(out.math, out.shape[0])
    if step != 1:
        values = lax.mul(values, convert(step, out.math))
    return lax.add(values, convert(start, out.math)) if start else values
