"""A checkpoint's files as deferred tensors, decoded by safetensors and PyTorch themselves."""

from __future__ import annotations

import json
import math
import os
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from hloflow.storage.checkpoints.distributed import read_distributed
from hloflow.storage.checkpoints.stock_tiles import bytes_of, tiled_rows
from hloflow.storage.fs import files, hub_backend
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.tiles import TiledTensor
from hloflow.tasks.sources.calling.arrays import Tensor
from hloflow.tasks.sources.reference.huggingface.deferred import Deferred, rows, stored


def open_file(url: str, scratch: Path) -> dict[str, Deferred]:
    """The tensors of a weights file. `scratch` is a path to use if the file is remote."""
    path = hub_backend.cached_path(url) if files.scheme(url) == "hf" else None
    path = path or (None if files.is_remote(url) else url)
    if url.endswith(".safetensors"):
        return _mapped(_load_safetensors(path)) if path else _Mirror(url, scratch).tensors()
    with files.open_read(url) as reader:
        zipped = zipfile.is_zipfile(reader)
        reader.seek(0)
        if not zipped:
            return _mapped(torch.load(reader, "cpu", weights_only=True))
        if path:
            return _mapped(torch.load(path, "cpu", weights_only=True, mmap=True))
        state = torch.load(reader, "meta", weights_only=True)
    return {
        key: stored(like.shape, like.dtype, partial(_fetch_rows, url, like))
        for key, like in state.items()
        if torch.is_tensor(like)
    }


def open_distributed(entry: FileInfo) -> dict[str, Deferred]:
    """Its tiles are where our reading of the metadata says. PyTorch finds the bytes in each."""
    tensors = read_distributed(entry).items()
    return {k: stored(t.shape, getattr(torch, t.dtype), partial(_tiled, t)) for k, t in tensors}


def _tiled(tensor: TiledTensor, start: int, stop: int) -> Tensor:
    found = tiled_rows(tensor, slice(start, stop))
    # PyTorch takes none of ml_dtypes' types from NumPy.
    return torch.from_numpy(found.view(f"i{found.itemsize}")).view(getattr(torch, tensor.dtype))


def _load_safetensors(path: str | Path) -> dict[str, Tensor]:
    """Views of the file's mapped pages, which aren't read until they are touched."""
    with safe_open(path, framework="pt", backend="mmap") as file:
        keys = file.keys()
        return {key: file.get_tensor(key) for key in keys}


def _mapped(state: dict[str, Any]) -> dict[str, Deferred]:
    return {
        key: stored(tensor.shape, tensor.dtype, partial(rows, tensor.detach()))
        for key, tensor in state.items()
        if torch.is_tensor(tensor)
    }


def _fetch_rows(url: str, like: Tensor, start: int, stop: int) -> Tensor:
    """Rows of a tensor in a remote archive, from where PyTorch says that its storage is."""
    first, size = bytes_of(view := rows(like, start, stop), like)
    raw = torch.empty(size, dtype=torch.uint8)
    files.read_into(url, first, raw.numpy().data)
    return raw.view(like.dtype).as_strided(view.shape, view.stride())


class _Mirror:
    """A sparse local copy of a remote safetensors file: its header, and the rows last asked for."""

    def __init__(self, url: str, path: Path) -> None:
        self._url, self._path, self._size = url, path, files.require(url).size
        self._start = 8 + int.from_bytes(files.read_bytes(url, 0, 8), "little")
        header = files.read_bytes(url, 0, self._start)
        self._entries = json.loads(header[8:])
        path.write_bytes(header)
        os.truncate(path, self._size)

    def tensors(self) -> dict[str, Deferred]:
        return {
            key: stored(like.shape, like.dtype, partial(self._rows, key, like.itemsize))
            for key, like in _load_safetensors(self._path).items()
        }

    def _rows(self, key: str, itemsize: int, start: int, stop: int) -> Tensor:
        entry = self._entries[key]
        row_bytes = math.prod(entry["shape"][1:]) * itemsize
        first = self._start + entry["data_offsets"][0] + start * row_bytes
        try:
            with files.explained("write", str(self._path)), self._path.open("r+b") as copy:
                copy.seek(first)
                for chunk in files.read_chunks(self._url, first, (stop - start) * row_bytes):
                    copy.write(chunk)
            with safe_open(self._path, framework="pt", backend="mmap") as file:
                return rows(file.get_tensor(key), start, stop).clone()
        finally:
            os.truncate(self._path, self._start)
            os.truncate(self._path, self._size)
