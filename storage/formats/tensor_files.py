"""Small files of named arrays, `.safetensors` or `.npz`: inputs, outputs and reference values."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError
from hloflow.storage.formats.safetensors_format import encode_header, read_header
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import AbsentTensor, as_bytes

_SUFFIXES = (".safetensors", ".npz")


def read_arrays(url: str) -> Arrays:
    """Either format, told apart by content."""
    file = files.require(url)
    head = files.read_bytes(url, 0, 9)
    if head[8:9] == b"{":
        return {name: tensor.read() for name, tensor in read_header(file).items()}
    if not head.startswith(b"PK"):
        raise _unreadable(url, "it is neither .safetensors nor .npz")
    with files.open_read(url) as reader:
        return decode_npz(reader, url)


def decode_npz(reader: BinaryIO, url: str) -> Arrays:
    try:
        with np.load(reader, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise _unreadable(url, str(error)) from None


def _unreadable(url: str, cause: str) -> InputError:
    return InputError(
        f"can't read arrays from {url}: {cause}",
        "Save them by name, with numpy.savez or safetensors.numpy.save_file.",
    )


def check_suffix(url: str) -> None:
    if not url.lower().endswith(_SUFFIXES):
        raise InputError(
            f"can't tell which format {url} should be", "End it in .safetensors or .npz."
        )


def _widened(array: Array) -> Array:
    """The same values in a type that NumPy itself has."""
    dtype = dtypes.named(array.dtype.name)
    return array if hasattr(np, dtype.name) else array.astype(dtype.roomier)


def encode_arrays(arrays: Mapping[str, Array], suffix: str) -> bytes:
    """The bytes of a file. Types that the format lacks are widened, which loses nothing."""
    buffer = io.BytesIO()
    if suffix.lower().endswith(".npz"):
        # Not `np.savez`, which has parameters that an array's name could collide with.
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _widened(array), allow_pickle=False)
        return buffer.getvalue()
    held = {
        name: array if dtypes.named(array.dtype.name).safetensors else _widened(array)
        for name, array in arrays.items()
    }
    buffer.write(encode_header({n: AbsentTensor(a.dtype.name, a.shape) for n, a in held.items()}))
    for array in held.values():
        buffer.write(as_bytes(array))
    return buffer.getvalue()


def write_arrays(url: str, arrays: Mapping[str, Array]) -> None:
    check_suffix(url)
    files.write_bytes(url, encode_arrays(arrays, url))
