"""Ops that read or write at computed positions. A position out of range is clamped or dropped."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hloflow.tasks.sources.read.torch.lowering.table import (
    BOOL,
    INDEX,
    ResultType,
    UnsupportedError,
    Value,
    axis,
    broadcast,
    convert,
    rule,
)

_COMBINE = {"sum": "add", "add": "add", "prod": "multiply", "multiply": "multiply"}
_COMBINE |= {"amax": "max", "amin": "min", "mean": "add"}


@rule("embedding")
def _embedding(out: ResultType, table: Value, ids: Value, *_: Any) -> Value:
    numbers = lax.GatherDimensionNumbers((ids.ndim,), (0,), (0,))
    rows = lax.expand_dims(convert(ids, INDEX), [ids.ndim])
    # StableHLO's gather clamps by definition, so no op is needed for that.
    return lax.gather(table, rows, numbers, (1, table.shape[1]), mode="promise_in_bounds")


@rule("index_select")
def _index_select(out: ResultType, x: Value, dim: int, index: Value) -> Value:
    return lax.reshape(jnp.take(x, index, axis(dim, x), mode="clip"), out.shape)


@rule("gather")
def _gather(out: ResultType, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not index.size:
        return lax.full(out.shape, 0, out.dtype)
    dim, index = axis(dim, x), jnp.atleast_1d(index)
    limits = [x.shape[d] if d == dim else size for d, size in enumerate(index.shape)]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, limits), index, dim, mode="clip").reshape(
        out.shape
    )


def _subscript(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == BOOL for index in indices):
        raise UnsupportedError("indexing by a mask, which makes a shape depend on the data")
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index", "_unsafe_index")
def _index(out: ResultType, x: Value, indices: Sequence[Value | None]) -> Value:
    return jnp.asarray(x).at[_subscript(indices)].get(mode="clip")


@rule("index_put", "_unsafe_index_put")
def _index_put(
    out: ResultType,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Value:
    values = convert(values, out.dtype)
    if accumulate and out.dtype == BOOL:
        counts = ResultType(out.shape, INDEX)
        return _index_put(counts, convert(x, INDEX), indices, values, accumulate) > 0
    *skipped, mask = indices
    if mask is not None and mask.dtype == BOOL:
        if any(index is not None for index in skipped):
            raise UnsupportedError("a mask together with other indices")
        dims = range(len(skipped), len(skipped) + mask.ndim)
        rest = x.shape[dims.stop :]
        count = values.shape[-1 - len(rest)] if values.ndim > len(rest) else 1
        flat = (*x.shape[: dims.start], count, *rest)
        turns = jnp.cumsum(mask.ravel()) - 1 if count > 1 else jnp.zeros(mask.size, INDEX)
        if values.size == 1:
            new = broadcast(lax.reshape(values, ()), out.shape)
        else:  # The nth place that is true gets the nth value.
            new = jnp.take(broadcast(values, flat), turns, dims.start, mode="clip")
        chosen, new = lax.broadcast_in_dim(mask, out.shape, dims), new.reshape(out.shape)
        return lax.select(chosen, x + new if accumulate else new, x)
    place = jnp.asarray(x).at[_subscript(indices)]
    return place.add(values) if accumulate else place.set(values)


def _scattered(x: Value, dim: int, index: Value, source: Value, combine: str) -> Value:
    if x.dtype == BOOL and combine != "set":
        source = convert(convert(source, BOOL), INDEX)
        return _scattered(convert(x, INDEX), dim, index, source, combine) > 0
    if not index.size:
        return x
    source = convert(source, x.dtype)
    if source.ndim:
        source = lax.slice(source, [0] * source.ndim, index.shape)
    positions = tuple(
        convert(index, INDEX) if d == axis(dim, x) else lax.broadcasted_iota(INDEX, index.shape, d)
        for d in range(x.ndim)
    )
    return getattr(jnp.asarray(x).at[positions], combine)(source)


@rule("scatter")
def _scatter(
    out: ResultType, x: Value, dim: int, index: Value, source: Value, reduce: str | None = None
) -> Value:
    return _scattered(x, dim, index, source, _COMBINE[reduce] if reduce else "set")


@rule("scatter_reduce", "scatter_add")
def _scatter_reduce(
    out: ResultType,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str = "sum",
    include_self: bool = True,
) -> Value:
    x = convert(x, out.math)
    if not include_self:
        # Any one of the values that land on a position can start its maximum or minimum.
        start = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source)
        x = _scattered(x, dim, index, start, "set")
    total = _scattered(x, dim, index, source, _COMBINE[reduce])
    if reduce != "mean":
        return total
    counts = jnp.maximum(_scattered(jnp.full_like(x, include_self), dim, index, 1, "add"), 1)
    return total // counts if jnp.issubdtype(x.dtype, jnp.integer) else total / counts


@rule("select_scatter")
def _select_scatter(out: ResultType, x: Value, source: Value, dim: int, index: int) -> Value:
    row = convert(source, out.dtype)
    return lax.dynamic_update_index_in_dim(x, row, index % x.shape[dim], axis(dim, x))


@rule("masked_scatter")
def _masked_scatter(out: ResultType, x: Value, mask: Value, source: Value) -> Value:
    mask = broadcast(mask, out.shape)
    taken = jnp.take(source.ravel(), jnp.cumsum(mask.ravel()) - 1, mode="clip")
    return lax.select(mask, taken.reshape(out.shape), broadcast(x, out.shape))


@rule("bucketize")
def _bucketize(
    out: ResultType, x: Value, boundaries: Value, right: bool = False, **_: Any
) -> Value:
    side = "right" if right else "left"
    return jnp.searchsorted(boundaries, x, side=side, method="compare_all")


@rule("searchsorted")
def _searchsorted(
    out: ResultType,
    ordered: Value,
    x: Value,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Value = None,
    **_: Any,
) -> Value:
    if sorter is not None:
        ordered = jnp.take_along_axis(ordered, sorter, -1)
    search = partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    search = partial(search, method="scan_unrolled")
    for _axis in ordered.shape[:-1]:
        search = jax.vmap(search)
    return search(ordered, x)
