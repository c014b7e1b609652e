"""A distributed checkpoint's tensor, with each tile found by PyTorch or by safetensors itself."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import missing_extra
from hloflow.storage.checkpoints.distributed import SavedTile
from hloflow.storage.checkpoints.stock_safetensors import read_rows
from hloflow.storage.fs import files
from hloflow.storage.fs.byte_ranges import ByteRange, Window
from hloflow.storage.tensors.lazy import RawTensor
from hloflow.storage.tensors.tiles import TiledTensor


def tiled_rows(tensor: TiledTensor, rows: slice | None) -> Array:
    """They may be a view of a file's pages."""
    start, stop, _ = (rows or slice(None)).indices(tensor.shape[0] if tensor.shape else 1)
    shape = (stop - start, *tensor.shape[1:]) if tensor.shape else ()
    pieces = []
    for corner, tile in tensor.tiles:
        assert isinstance(tile, SavedTile)
        if not shape:
            return _tile_rows(tile, None)
        top = corner[0]
        if (first := max(start, top)) < (last := min(stop, top + tile.shape[0])):
            pieces.append(
                ((first - start, *corner[1:]), _tile_rows(tile, slice(first - top, last - top)))
            )
    if len(pieces) == 1:
        return pieces[0][1]
    whole = np.zeros(shape, dtypes.named(tensor.dtype).numpy)
    for corner, piece in pieces:
        whole[tuple(slice(at, at + n) for at, n in zip(corner, piece.shape, strict=True))] = piece
    return whole


@functools.lru_cache(1024)
def _outline(span: ByteRange) -> Any:
    try:
        import torch
    except ModuleNotFoundError:
        raise missing_extra("torch", "Validating a distributed checkpoint") from None
    return torch.load(Window(span), "meta", weights_only=True)


def bytes_of(view: Any, loaded: Any) -> tuple[int, int]:
    """Where in its archive a view of a `loaded` meta tensor starts, and how many bytes it spans."""
    extent = 1 + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    first = loaded.untyped_storage()._checkpoint_offset + view.storage_offset() * view.itemsize
    return first, extent * view.itemsize


def _tile_rows(tile: SavedTile, rows: slice | None) -> Array:
    located = tile.located()  # This explains a damaged one.
    if not tile.zipped:
        assert isinstance(located, RawTensor)
        return read_rows(located, tile.key, rows, tile.span.offset)
    like = _outline(tile.span)
    view, url = like if rows is None else like[rows], tile.span.file.url
    first, size = bytes_of(view, like)
    first += tile.span.offset
    if files.is_remote(url):
        files.read_into(url, first, (raw := np.empty(size, np.uint8)).data)
    else:
        raw = np.memmap(url, np.uint8, "c", first, size)
    element = dtypes.named(str(like.dtype).removeprefix("torch.")).numpy
    strides = [step * like.itemsize for step in view.stride()]
    return np.ndarray(tuple(view.shape), element, raw, strides=strides)
