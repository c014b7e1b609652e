"""The tensor types of the builtin and VHLO dialects, as bytecode encodes them."""

from __future__ import annotations

from collections.abc import Callable

from hloflow.ir.scan.cursor import Cursor
from hloflow.ir.scan.skeleton import Shape
from hloflow.spec import dtypes

TypeEntry = Callable[[int], tuple[str | None, Cursor]]
"""A type's dialect and encoding, by index. The dialect is None for a type stored as text."""

_RANKED_TENSOR = {"builtin": 13, "vhlo": 20}
_COMPLEX = {"builtin": 9, "vhlo": 1}
_BUILTIN_INTEGER = 0
_INTEGER_PREFIXES = ("i", "si", "ui", "?")
_SCALARS = {
    "builtin": {
        **dict(enumerate(("bf16", "f16", "f32", "f64"), 3)),
        **dict(enumerate(("f8E5M2", "f8E4M3", "f8E4M3FN", "f8E5M2FNUZ", "f8E4M3FNUZ"), 22)),
        **dict(enumerate(("f8E4M3B11FNUZ", "f8E3M4", "f4E2M1FN", "f6E2M3FN", "f6E3M2FN"), 27)),
        32: "f8E8M0FNU",
    },
    "vhlo": {
        0: "i1",
        **dict(enumerate(("bf16", "f16", "f32", "f64", "f8E4M3FN", "f8E5M2"), 2)),
        **dict(enumerate(("i4", "i8", "i16", "i32", "i64"), 10)),
        **dict(enumerate(("ui4", "ui8", "ui16", "ui32", "ui64"), 15)),
        **dict(enumerate(("f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ"), 27)),
        **dict(enumerate(("i2", "ui2"), 31)),
        **dict(enumerate(("f8E4M3", "f8E3M4", "f4E2M1FN", "f6E2M3FN", "f6E3M2FN"), 35)),
        40: "f8E8M0FNU",
    },
}
_MAX_RANK = 64


def tensor_type(entry: TypeEntry, index: int) -> tuple[str, Shape] | None:
    """The element type and shape of a static tensor type; None for any other type."""
    dialect, cursor = entry(index)
    if dialect not in _RANKED_TENSOR or cursor.varint() != _RANKED_TENSOR[dialect]:
        return None
    rank = cursor.count()
    if rank > _MAX_RANK:
        return None
    shape = tuple(cursor.signed() for _ in range(rank))
    dtype = dtypes.BY_MLIR.get(_element(entry, cursor.varint(), outermost=True))
    return (dtype.name, shape) if dtype and min(shape, default=0) >= 0 else None


def _element(entry: TypeEntry, index: int, *, outermost: bool) -> str:
    dialect, cursor = entry(index)
    if dialect is None:
        return cursor.data.rstrip(b"\0").decode(errors="replace")
    if dialect not in _SCALARS:
        return ""
    code = cursor.varint()
    if code == _COMPLEX[dialect] and outermost:
        return f"complex<{_element(entry, cursor.varint(), outermost=False)}>"
    if dialect == "builtin" and code == _BUILTIN_INTEGER:
        width, signedness = divmod(cursor.varint(), 4)
        return f"{_INTEGER_PREFIXES[signedness]}{width}"
    return _SCALARS[dialect].get(code, "")
