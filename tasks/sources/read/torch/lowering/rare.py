"""The rest of core ATen: Fourier transforms, distances, bags of embeddings and gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hloflow.tasks.sources.read.torch.lowering.table import RULES, ResultType, Value, rule, widened

_SUM, _MEAN = 0, 1


def _scaled(made: Value, sizes: Sequence[int], normalization: int) -> Value:
    """By 1, or over the root of the number of points, or over that number."""
    return made / math.prod(sizes) ** (normalization / 2)


@rule("_fft_r2c")
def _fft_r2c(out: ResultType, x: Value, dim: list[int], normalization: int, half: bool) -> Value:
    made = (jnp.fft.rfftn if half else jnp.fft.fftn)(x, axes=dim)
    return _scaled(made, [x.shape[each] for each in dim], normalization)


@rule("_fft_c2r")
def _fft_c2r(out: ResultType, x: Value, dim: list[int], normalization: int, last: int) -> Value:
    sizes = [out.shape[each] for each in dim]
    return _scaled(jnp.fft.irfftn(x, sizes, dim, "forward"), sizes, normalization)


@rule("_fft_c2c")
def _fft_c2c(out: ResultType, x: Value, dim: list[int], normalization: int, forward: bool) -> Value:
    made = jnp.fft.fftn(x, axes=dim) if forward else jnp.fft.ifftn(x, axes=dim, norm="forward")
    return _scaled(made, [x.shape[each] for each in dim], normalization)


@rule("_cdist_forward")
def _cdist(out: ResultType, x: Value, y: Value, p: float, *_: Any) -> Value:
    gaps = widened(x)[..., :, None, :] - widened(y)[..., None, :, :]
    return jnp.linalg.vector_norm(gaps, axis=-1, ord=p)


@rule("_pdist_forward")
def _pdist(out: ResultType, x: Value, p: float = 2) -> Value:
    return _cdist(out, x, x, p)[np.triu_indices(len(x), 1)]


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    out: ResultType,
    table: Value,
    ids: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Value = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Value]:
    """Its other three results are only for its gradient."""
    count, rows = out.shape[0], widened(jnp.take(table, ids, 0, mode="clip"))
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), "right", method="compare_all") - 1
    bags = jnp.where(ids == padding_idx, count, bags)  # A bag out of range is dropped.
    sizes = jax.ops.segment_sum(jnp.ones((len(ids), 1), out.math), bags, count)
    if per_sample_weights is not None:
        rows *= widened(per_sample_weights)[:, None]
    made = (jax.ops.segment_sum if mode in (_SUM, _MEAN) else jax.ops.segment_max)(
        rows, bags, count
    )
    return [jnp.where(sizes > 0, made / sizes if mode == _MEAN else made, 0), None, None, None]


@rule("resize", "resize_")
def _resize(out: ResultType, x: Value, *_: Any, **__: Any) -> Value:
    size = math.prod(out.shape)
    return jnp.pad(x.ravel(), (0, max(size - x.size, 0)))[:size].reshape(out.shape)


def _gradients(name: str, result: Value, operands: Sequence[Value], *settings: Any) -> Any:
    forward = partial(RULES[name], ResultType(result.shape, widened(result).dtype))
    pull = jax.vjp(lambda *given: forward(*given, *settings), *map(widened, operands))[1]
    return pull(widened(result))


@rule("avg_pool2d_backward")
def _avg_pool_backward(out: ResultType, result: Value, x: Value, *settings: Any) -> Value:
    return _gradients("avg_pool2d", result, [x], *settings)[0]


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_backward(out: ResultType, result: Value, x: Value) -> Value:
    return _gradients("_adaptive_avg_pool2d", result, [x], result.shape[-2:])[0]


@rule("convolution_backward")
def _convolution_backward(
    out: ResultType, result: Value, x: Value, kernel: Value, _: Any, *settings: Any
) -> list[Value]:
    bias = widened(result).sum((0, *range(2, result.ndim)))
    return [*_gradients("convolution", result, [x, kernel], None, *settings[:-1]), bias]
