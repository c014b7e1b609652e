"""Matrix products, convolutions and pooling. Half-precision products accumulate in f32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from hloflow.tasks.sources.read.torch.lowering.table import (
    F32,
    ResultType,
    Value,
    broadcast,
    convert,
    is_float,
    math_type,
    operands,
    rule,
)


@dataclass(frozen=True)
class Joined:
    """Weights that the model stacks or concatenates when it loads, kept apart while they can be.

    Joining them in the program would copy them on every call.
    """

    parts: Sequence[Value]
    axis: int
    stacked: bool

    def whole(self) -> Value:
        parts = [whole(part) for part in self.parts]
        return jnp.stack(parts, self.axis) if self.stacked else lax.concatenate(parts, self.axis)

    def row(self, index: int) -> Value:
        if self.axis:
            return Joined([_row(part, index) for part in self.parts], self.axis - 1, self.stacked)
        return self.parts[index] if self.stacked else _row(self.whole(), index)


def whole(value: Value) -> Value:
    return value.whole() if isinstance(value, Joined) else value


def _row(value: Value, index: int) -> Value:
    return value.row(index) if isinstance(value, Joined) else value[index]


def _precision(x: Value) -> dict[str, Any]:
    # Accelerators round f32 operands to fewer bits unless told otherwise.
    exact = lax.Precision.HIGHEST if x.dtype == F32 else None
    return {"precision": exact, "preferred_element_type": math_type(x.dtype)}


def _dot(x: Value, y: Value, contracted: tuple[int, int], batch: int = 0) -> Value:
    numbers = (([contracted[0]], [contracted[1]]), (range(batch), range(batch)))
    return lax.dot_general(x, y, numbers, **_precision(x))


@rule("linear")
def _linear(out: ResultType, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _dot(x, weight, (x.ndim - 1, weight.ndim - 1))
    return product if bias is None else lax.add(product, *operands(out, bias))


@rule("matmul", "mm", "bmm", "mv", "dot")
def _matmul(out: ResultType, x: Value, y: Value) -> Value:
    """Every batch dimension stays its own, so that attention can be split by heads."""
    if y.ndim <= 2 or x.ndim == 1:
        return _dot(x, y, (x.ndim - 1, max(y.ndim - 2, 0)))
    batch = out.shape[:-2]
    x, y = broadcast(x, batch + x.shape[-2:]), broadcast(y, batch + y.shape[-2:])
    return _dot(x, y, (len(batch) + 1, len(batch)), len(batch))


@rule("addmm", "baddbmm", "addmv")
def _addmm(
    out: ResultType, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    product = _matmul(out, x, y)
    product = product if alpha == 1 else product * alpha
    if beta == 0:
        return product
    [bias] = operands(out, bias)
    return lax.add(product, bias if beta == 1 else bias * beta)


@rule("linalg_vecdot")
def _vecdot(out: ResultType, x: Value, y: Value, dim: int = -1) -> Value:
    """An axis that only one of them has isn't broadcast, so this may be a matrix product."""
    shape = np.broadcast_shapes(x.shape, y.shape)
    terms: list[Any] = []
    for each in (jnp.conj(convert(x, out.dtype)), convert(y, out.dtype)):
        axes = enumerate(each.shape, len(shape) - each.ndim)
        terms += [jnp.squeeze(each), [axis for axis, size in axes if size != 1]]
    kept = [axis for axis, size in enumerate(shape) if size != 1 and axis != dim % len(shape)]
    return jnp.einsum(*terms, kept, **_precision(terms[0])).reshape(out.shape)


@rule("expert_linear")
def _expert_linear(out: ResultType, x: Value, weights: Value, transposed: bool) -> Value:
    """Each expert's `linear`, of tokens that they share (2-d) or of its own (3-d)."""
    inner = 0 if transposed else 1

    def apply(tokens: Value, weight: Value) -> Value:
        lead = tokens.ndim - 2
        if isinstance(weight, Joined) and not weight.stacked and weight.axis == lead + 1 - inner:
            return lax.concatenate([apply(tokens, part) for part in weight.parts], lead + 1)
        if lead and isinstance(weight, Joined):
            experts = range(out.shape[0])
            return jnp.stack([apply(x if x.ndim == 2 else x[e], weight.row(e)) for e in experts])
        return convert(_dot(tokens, whole(weight), (lead + 1, lead + inner), lead), out.dtype)

    return apply(broadcast(x, (out.shape[0], *x.shape[-2:])), weights)


def _each(sizes: Sequence[int] | int, count: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed


_FEW_TAPS = 8


def _by_taps(out: ResultType, x: Value, kernel: Value, dilation: int) -> Value:
    """A short filter for each channel, as a sum that fuses. XLA's grouped convolution is slow."""
    x, kernel = convert(x, out.math), convert(kernel, out.math)
    # A history is joined from single entries, and XLA undoes that only for single slices.
    width = 1 if out.shape[2] <= _FEW_TAPS else out.shape[2]

    def term(start: int, tap: int) -> Value:
        taken = lax.slice_in_dim(x, start + tap * dilation, start + tap * dilation + width, axis=2)
        return taken * lax.broadcast_in_dim(kernel[:, 0, tap], taken.shape, [1])

    taps, starts = range(kernel.shape[2]), range(0, out.shape[2], width)
    return lax.concatenate([reduce(lax.add, (term(n, tap) for tap in taps)) for n in starts], 2)


@rule("convolution")
def _convolution(
    out: ResultType,
    x: Value,
    kernel: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    rank = x.ndim - 2
    stride, padding, dilation = _each(stride, rank), _each(padding, rank), _each(dilation, rank)
    pads, spread = [(p, p) for p in padding], [1] * rank
    if transposed:
        window = kernel.shape[2:]
        by_group = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = lax.rev(by_group.reshape(out.shape[1], -1, *window), range(2, x.ndim))
        edges = [d * (k - 1) - p for d, k, p in zip(dilation, window, padding, strict=True)]
        pads = [(e, e + more) for e, more in zip(edges, _each(output_padding, rank), strict=True)]
        stride, spread = spread, stride
    by_channel = groups == x.shape[1] == out.shape[1] > 1 and stride == spread == [1]
    if by_channel and not transposed and kernel.shape[2] <= _FEW_TAPS:
        result = _by_taps(
            out,
            lax.pad(x, convert(0, x.dtype), [(0, 0, 0)] * 2 + [(*pads[0], 0)]),
            kernel,
            dilation[0],
        )
    else:
        result = lax.conv_general_dilated(
            x, kernel, stride, pads, spread, dilation, feature_group_count=groups, **_precision(x)
        )
    if bias is None:
        return result
    return result + lax.broadcast_in_dim(convert(bias, out.math), out.shape, [1])


@dataclass(frozen=True)
class _Window:
    """A pooling window over the last axes of a tensor."""

    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    @classmethod
    def of(
        cls, rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1
    ) -> _Window:
        return cls(*(_each(sizes, rank) for sizes in (size, stride or size, padding, dilation)))

    def reduce(self, out: ResultType, x: Value, start: Any, combine: Any) -> Value:
        """The far edge is padded to give `out`, which is all that `ceil_mode` means."""
        lead = out.ndim - len(self.size)
        pads = [(0, 0)] * lead
        for i, near in enumerate(self.padding):
            reach = (out.shape[lead + i] - 1) * self.stride[i]
            reach += (self.size[i] - 1) * self.dilation[i] + 1
            have = (x[0] if isinstance(x, tuple) else x).shape[lead + i]
            pads.append((near, reach - have - near))
        size, stride, dilation = ([1] * lead + s for s in (self.size, self.stride, self.dilation))
        return lax.reduce_window(x, start, combine, size, stride, pads, None, dilation)


def _max_pool(rank: int, out: ResultType, x: Value, *arguments: Any) -> list[Value]:
    window, x = _Window.of(rank, *arguments[:4]), convert(x, out.math)
    lowest = np.array(-np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min, x.dtype)
    area = x.shape[-rank:]
    positions = broadcast(jnp.arange(math.prod(area)).reshape(area), x.shape)

    def first_largest(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        keep = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(keep, a[0], b[0]), lax.select(keep, a[1], b[1])

    start = (lowest, np.int64(math.prod(area)))
    indices = window.reduce(out, (x, positions), start, first_largest)[1]
    return [window.reduce(out, x, lowest, lax.max), indices]


def _average_pool(
    rank: int,
    out: ResultType,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    window = _Window.of(rank, size, stride, padding)
    total = window.reduce(out, convert(x, out.math), convert(0, out.math), lax.add)
    counts = np.ones((), out.math)
    for i, pad in enumerate(window.padding):
        starts = np.arange(out.shape[i - rank]) * window.stride[i] - pad
        margin = pad if count_include_pad else 0
        ends = np.minimum(starts + window.size[i], x.shape[i - rank] + margin)
        counts = np.multiply.outer(counts, ends - np.maximum(starts, -margin))
    return lax.div(total, *operands(out, divisor_override or counts))


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(out: ResultType, x: Value, sizes: Sequence[int]) -> Value:
    x = convert(x, out.math)
    for dim, count in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[dim]
        spans = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        means = [lax.slice_in_dim(x, *span, axis=dim).mean(dim, keepdims=True) for span in spans]
        x = lax.concatenate(means, dim)
    return x
