"""The arrays of an HDF5 file, such as Keras's `model.weights.h5`, read lazily through h5py."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, first_line, missing_extra
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes

_MAGIC = b"\x89HDF\r\n\x1a\n"
_VARIABLES = "vars"


def is_hdf5(file: FileInfo) -> bool:
    return files.read_bytes(file.url, 0, len(_MAGIC)) == _MAGIC


@contextmanager
def opened(file: FileInfo) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise missing_extra("hdf5", "Reading an HDF5 checkpoint") from None
    with files.open_read(file.url) as stream:
        try:
            with h5py.File(stream) as root:
                yield root
        except (OSError, KeyError, RuntimeError) as error:
            raise InputError(
                f"{file.url} is a truncated or damaged HDF5 file: {first_line(error)}",
                "Download or save it again.",
            ) from None


@dataclass(frozen=True)
class Hdf5Tensor(LazyTensor):
    """Consecutive rows of one dataset."""

    file: FileInfo
    path: str
    scope: tuple[str, ...] = field(repr=False)
    """The names that Keras gave the layers around it, outermost first. Its path has others."""
    first_row: int = 0

    def rows(self, start: int, stop: int) -> Hdf5Tensor:
        shape = (stop - start, *self.shape[1:])
        return replace(self, shape=shape, first_row=self.first_row + start)

    def chunks(self) -> Iterator[memoryview]:
        with opened(self.file) as root:
            dataset = root[self.path]
            if not self.shape or not self.nbytes:
                yield as_bytes(np.asarray(dataset[()]))
                return
            step = max(files.CHUNK_BYTES * self.shape[0] // self.nbytes, 1)
            for start in range(self.first_row, stop := self.first_row + self.shape[0], step):
                yield as_bytes(dataset[start : min(start + step, stop)])


def read_hdf5(file: FileInfo) -> dict[str, LazyTensor]:
    """By their paths, in the order in which they were written."""
    found: list[tuple[int, Hdf5Tensor]] = []

    def visit(path: str, item: Any) -> None:
        if not hasattr(item, "dtype") or item.shape is None:
            return
        if item.external or item.is_virtual:
            raise InputError(
                f"{path} in {file.url} is kept in another file", "Save the weights in one file."
            )
        # Keras stores bfloat16 as bare bytes, and says so in an attribute.
        dtype = str(item.attrs.get("dtype")) if item.dtype.kind == "V" else item.dtype.name
        if dtype in dtypes.BY_NAME and dtypes.named(dtype).itemsize == item.dtype.itemsize:
            tensor = Hdf5Tensor(dtype, item.shape, file, path, _scope(item))
            found.append((item.id.get_offset() or 0, tensor))

    with opened(file) as root:
        root.visititems(visit)
    if not found:
        raise InputError(f"{file.url} holds no arrays", "Save the model once it is built.")
    return {tensor.path: tensor for _, tensor in sorted(found, key=lambda pair: pair[0])}


def _scope(dataset: Any) -> tuple[str, ...]:
    names, group = [], dataset.parent.parent
    while group.name != "/":
        if _VARIABLES in group and (name := group[_VARIABLES].attrs.get("name")):
            names.append(str(name))
        group = group.parent
    return tuple(reversed(names))
