"""Copying one row of a batch's state into another batch, without leaving the device."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from hloflow.runtime.xla.loaded import Buffer
from hloflow.spec.dtypes import Array


def with_row(
    into: Buffer | tuple[int, ...], row: int, source: Buffer | Array, source_row: int, axis: int
) -> Buffer:
    """`into`, which is used up, with that whole row replaced. A shape stands for zeros.

    The source's other axes are cut, or continued with zeros, to fit.
    """
    with jax.enable_x64(True):
        if isinstance(into, tuple):
            return _among_zeros(into, row, source, source_row, axis)
        return _replaced(into, row, source, source_row, axis)


def _replace(into: Buffer, row: int, source: Buffer, source_row: int, axis: int) -> Buffer:
    own = jax.lax.dynamic_slice_in_dim(source, source_row, 1, axis)
    sizes = enumerate(zip(into.shape, own.shape, strict=True))
    widths = [(0, 0 if at == axis else wanted - size, 0) for at, (wanted, size) in sizes]
    fitted = jax.lax.pad(own, jnp.zeros((), own.dtype), widths)
    return jax.lax.dynamic_update_slice_in_dim(into, fitted, row, axis)


_replaced = jax.jit(_replace, static_argnums=4, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _among_zeros(
    shape: tuple[int, ...], row: int, source: Buffer, source_row: int, axis: int
) -> Buffer:
    return _replace(jnp.zeros(shape, source.dtype), row, source, source_row, axis)
