"""A `torch.save`d state dict as lazy tensors, read without PyTorch.

The pickle inside may name only the few globals that describe tensors, and none of PyTorch's own
is ever called, so a hostile file runs nothing.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.formats.safetensors_format import refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.byte_ranges import ByteRange, Window
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor, as_bytes

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")
_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, EOFError, OverflowError),
    *(ValueError, LookupError, TypeError, AttributeError, RecursionError, NotImplementedError),
)


@dataclass(frozen=True)
class StridedTensor(LazyTensor):
    """A view, such as a transpose, that was saved as it lay in memory. It is read whole."""

    span: RawTensor
    strides: tuple[int, ...]

    def chunks(self) -> Iterator[memoryview]:
        flat = self.span.read()
        raw = flat.view(f"V{flat.itemsize}")
        steps = [stride * flat.itemsize for stride in self.strides]
        view = np.lib.stride_tricks.as_strided(raw, self.shape, steps, writeable=False)
        height = max(files.CHUNK_BYTES // view[:1].nbytes, 1)
        for start in range(0, len(view), height):
            yield as_bytes(view[start : start + height])


@dataclass(frozen=True)
class _View:
    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _view(storage: tuple[str, str], offset: int, shape: Any, strides: Any, *_: Any) -> _View:
    return _View(*storage, offset, tuple(shape), tuple(strides))


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], url: str) -> None:
        super().__init__(stream, encoding="utf-8")
        self._url = url
        self.storages: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.storage") and name in (*_STORAGE_TYPES, *dtypes.BY_NAME):
            return _STORAGE_TYPES.get(name, name)
        # Each is a fresh function, because a pickle can set attributes on what it is given.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: _view(*args)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):  # It names its type last.
            return lambda storage, *args: _view((storage[0], args[5]), *args)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise InputError(
            f"{self._url} holds more than tensors: unpickling it would run {module}.{name}",
            "If you trust it, load it yourself and save its state_dict with safetensors.",
        )

    def persistent_load(self, identity: Any) -> tuple[str, str]:
        kind, dtype, key, _, _, *view = identity
        if kind != "storage" or any(view):
            raise ValueError("it refers to something other than a whole storage")
        self.storages[str(key)] = dtype
        return str(key), dtype


Extents = dict[str, tuple[int, int]]
"""The offset and size in bytes of each storage."""


def is_zip(file: FileInfo) -> bool:
    """Whether the file is in the format of PyTorch 1.6 and later."""
    return files.read_bytes(file.url, 0, len(_ZIP_MAGIC)) == _ZIP_MAGIC


def read_torch_file(file: FileInfo) -> dict[str, LazyTensor]:
    """The tensors of a `pytorch_model.bin`, in either of PyTorch's formats."""
    refuse_lfs_pointer(file.url, files.read_bytes(file.url, 0, 32))
    try:
        if is_zip(file):
            state, extents = _read_zip(ByteRange.whole(file))
        else:
            with files.explained("read", file.url), files.open_read(file.url) as reader:
                state, extents = _read_legacy(reader, file)
        views = {str(k): view for k, view in state.items() if isinstance(view, _View)}
        tensors = {name: _tensor(file, view, extents) for name, view in views.items()}
    except DAMAGE as error:
        raise InputError(
            f"{file.url} is truncated, damaged or not a PyTorch checkpoint: {error}",
            "Finish the download, or save it again.",
        ) from None
    if not tensors:
        raise InputError(
            f"{file.url} isn't a state dict: it has no tensor at its top level",
            "Save the model with save_pretrained, or save only its state_dict().",
        )
    return tensors


def read_saved_tensor(span: ByteRange) -> LazyTensor:
    """One tensor that `torch.save` wrote into a part of a file. Raises any of `DAMAGE`."""
    view, extents = _read_zip(span)
    return _tensor(span.file, view, extents)


def _read_zip(span: ByteRange) -> tuple[Any, Extents]:
    reader, file = Window(span), span.file
    with zipfile.ZipFile(reader) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in members.values()):
            raise ValueError("its archive was compressed after it was saved")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        unpickler = _TensorUnpickler(io.BytesIO(archive.read(members["data.pkl"])), file.url)
    state, extents = unpickler.load(), {}
    header = memoryview(bytearray(_ZIP_HEADER.size))
    for key in unpickler.storages:
        member = members[f"data/{key}"]
        reader.seek(member.header_offset)
        reader.readinto(header)
        start = (
            span.offset + member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header))
        )
        extents[key] = start, member.file_size
    return state, extents


def _read_legacy(reader: io.BufferedReader, file: FileInfo) -> tuple[Any, Extents]:
    """Five pickles in a row, and then each storage after its length."""
    if (
        reader.peek(1)[:1] != pickle.PROTO
        or _TensorUnpickler(reader, file.url).load() != _LEGACY_MAGIC
    ):
        raise ValueError("it doesn't start as one does")
    _, system = (_TensorUnpickler(reader, file.url).load() for _ in range(2))
    if not system["little_endian"]:
        raise ValueError("it was saved on a big-endian machine")
    unpickler = _TensorUnpickler(reader, file.url)
    state, extents = unpickler.load(), {}
    for key in _TensorUnpickler(reader, file.url).load():
        size = dtypes.byte_size(unpickler.storages[key], struct.unpack("<Q", reader.read(8)))
        extents[key] = reader.tell(), size
        if reader.tell() + size > file.size:
            raise ValueError("a storage runs past its end")
        reader.seek(size, io.SEEK_CUR)
    return state, extents


def _tensor(file: FileInfo, view: _View, extents: Extents) -> LazyTensor:
    if not all(type(n) is int and n >= 0 for n in (view.offset, *view.shape, *view.strides)):
        raise ValueError("a tensor has a shape or offset that isn't a whole number")
    itemsize, (start, size) = dtypes.named(view.dtype).itemsize, extents[view.storage]
    first, axes = start + view.offset * itemsize, list(zip(view.shape, view.strides, strict=True))
    if 0 in view.shape:
        return RawTensor(view.dtype, view.shape, file, first)
    reach = 1 + sum((count - 1) * stride for count, stride in axes)
    if first + reach * itemsize > min(start + size, file.size):
        raise ValueError("a tensor reaches past the end of its storage")
    if all(n == 1 or step == math.prod(view.shape[i + 1 :]) for i, (n, step) in enumerate(axes)):
        return RawTensor(view.dtype, view.shape, file, first)
    span = RawTensor(view.dtype, (reach,), file, first)
    return StridedTensor(view.dtype, view.shape, span, view.strides)
