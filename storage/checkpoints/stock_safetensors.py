"""Rows of a tensor as the safetensors library reads them, wherever its file is."""

from __future__ import annotations

import re
import tempfile

import safetensors

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.storage.fs import files
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.storage.tensors.lazy import RawTensor

_EIGHT_BIT_FLOAT = re.compile(rb'("dtype"\s*:\s*)("F8_\w+")')


def read_rows(tensor: RawTensor, name: str, rows: slice | None, base: int = 0) -> Array:
    """None is all of them. The safetensors file may start at a `base` inside a larger one."""
    element = dtypes.named(tensor.dtype).numpy  # This also teaches NumPy the name bfloat16.
    eight_bit_float = tensor.dtype.startswith("float8")
    if not eight_bit_float and not base and not files.is_remote(tensor.file.url):
        return _from_file(tensor.file.url, name, rows)
    # The library opens only local files, and its NumPy reader lacks the 8-bit floats. It gets a
    # sparse copy that calls those bytes. If we are wrong about where the rows are, it finds zeros.
    whole = ByteRange(tensor.file, base, tensor.file.size - base)
    header = whole.part(0, 8 + int.from_bytes(whole.part(0, 8).read(), "little")).read()
    wanted = tensor if rows is None else tensor.rows(rows.start, rows.stop)
    with files.explained("copy", tensor.file.url), tempfile.NamedTemporaryFile() as copy:
        copy.write(_EIGHT_BIT_FLOAT.sub(lambda m: m[1] + b'"U8"'.ljust(len(m[2])), header))
        copy.seek(wanted.offset - base)
        copy.write(whole.part(wanted.offset - base, wanted.nbytes).read())
        copy.truncate(whole.size)
        copy.flush()
        array = _from_file(copy.name, name, rows)
    return array.view(element) if eight_bit_float else array


def _from_file(path: str, name: str, rows: slice | None) -> Array:
    with safetensors.safe_open(path, "numpy") as opened:
        array: Array = opened.get_tensor(name) if rows is None else opened.get_slice(name)[rows]
    return array
