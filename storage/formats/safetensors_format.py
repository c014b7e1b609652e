"""The header of a safetensors file, read and written.

The library's own reader and writer need whole tensors on a local disk; offsets let us stream.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor

MAX_HEADER_BYTES = 100_000_000
_METADATA = "__metadata__"
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(url: str, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise InputError(
            f"{url} is a Git LFS pointer, not the file itself",
            "Run `git lfs pull` in its repository.",
        )


def read_header(file: FileInfo) -> dict[str, RawTensor]:
    """The tensors of a safetensors file, after checking that they are all there."""
    return read_annotated(file)[0]


def read_annotated(file: FileInfo, base: int = 0) -> tuple[dict[str, RawTensor], Any]:
    """With its metadata. It may start at a `base` inside a larger file, and runs to the end."""
    head = files.read_bytes(file.url, base, 32)
    refuse_lfs_pointer(file.url, head)
    if len(head) < 9 or head[8:9] != b"{":
        cause = "is empty" if not head else "isn't a safetensors file"
        raise InputError(f"{file.url} {cause}", "Download or save it again.")
    start = base + 8 + struct.unpack("<Q", head[:8])[0]
    if start > min(file.size, base + MAX_HEADER_BYTES):
        raise _truncated(file, start)
    try:
        entries = json.loads(files.read_bytes(file.url, base + 8, start - base - 8))
        tensors = {
            name: _tensor(file, start, name, entry)
            for name, entry in entries.items()
            if name != _METADATA
        }
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(file, str(error)) from None
    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise _damaged(file, f"{name} overlaps another tensor or follows a gap")
        end += tensor.nbytes
    if end > file.size:
        raise _truncated(file, end)
    if end < file.size:
        raise _damaged(file, f"{file.size - end} bytes follow the last tensor")
    return tensors, entries.get(_METADATA)


def _tensor(file: FileInfo, start: int, name: str, entry: dict[str, list[int]]) -> RawTensor:
    dtype = dtypes.BY_SAFETENSORS.get(str(entry["dtype"]))
    if dtype is None:
        raise InputError(
            f"{name} in {file.url} has the element type {entry['dtype']}, which isn't supported",
            "Convert another release of the model.",
        )
    first, last = entry["data_offsets"]
    if not all(isinstance(n, int) and n >= 0 for n in (first, last, *entry["shape"])):
        raise ValueError(f"{name} has a shape or offset that isn't a whole number")
    tensor = RawTensor(dtype.name, tuple(entry["shape"]), file, start + first)
    if last - first != tensor.nbytes:
        raise ValueError(f"{name} has {last - first} bytes where its shape needs {tensor.nbytes}")
    return tensor


def _truncated(file: FileInfo, needed: int) -> InputError:
    return InputError(
        f"{file.url} is truncated: it has {file.size} bytes and its header needs {needed}",
        "Finish the download, or wait until the checkpoint is fully written.",
    )


def _damaged(file: FileInfo, cause: str) -> InputError:
    return InputError(
        f"{file.url} has a damaged safetensors header: {cause}", "Download or save it again."
    )


def encode_header(tensors: Mapping[str, LazyTensor]) -> bytes:
    """The bytes that precede `tensors`, in order, padded so that the data starts on a page.

    A type that the format lacks is declared as `U8`, or for complex128 as pairs of `F64`.
    """
    entries: dict[str, object] = {_METADATA: {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        dtype, shape = dtypes.named(tensor.dtype).safetensors or "U8", tensor.shape
        if tensor.dtype == "complex128":
            dtype, shape = "F64", (*shape, 2)
        span = [offset, offset + tensor.nbytes]
        key = f"{name}_" if name == _METADATA else name
        entries[key] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 4096)
    return struct.pack("<Q", len(text)) + text
