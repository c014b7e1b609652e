"""Element types, under the names that NumPy, MLIR and safetensors give them.

In memory and in a store every element is little-endian and takes whole bytes, as in NumPy with
ml_dtypes: a bool or a 4-bit integer takes one byte, with its unused high bits zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from hloflow.spec.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[Any]
    Arrays = dict[str, Array]
else:  # NumPy stays unimported for `--help`.
    Array = Any
    Arrays = dict[str, Any]

Shape = tuple[int, ...]


@dataclass(frozen=True)
class DType:
    """One element type."""

    name: str
    mlir: str
    safetensors: str | None
    bits: int
    kind: Literal["bool", "int", "uint", "float", "complex"]

    @property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8

    @property
    def inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def roomier(self) -> str:
        """For a type that only ml_dtypes has: one of NumPy's own that holds all its values."""
        return "float32" if self.kind == "float" else f"{self.kind}8"

    @property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes
        import numpy as np

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name, self.name))
        return found


ALL = (
    DType("bool", "i1", "BOOL", 1, "bool"),
    *(DType(f"int{n}", f"i{n}", None, n, "int") for n in (2, 4)),
    *(DType(f"uint{n}", f"ui{n}", None, n, "uint") for n in (2, 4)),
    *(DType(f"int{n}", f"i{n}", f"I{n}", n, "int") for n in (8, 16, 32, 64)),
    *(DType(f"uint{n}", f"ui{n}", f"U{n}", n, "uint") for n in (8, 16, 32, 64)),
    DType("float4_e2m1fn", "f4E2M1FN", None, 4, "float"),
    DType("float6_e2m3fn", "f6E2M3FN", None, 6, "float"),
    DType("float6_e3m2fn", "f6E3M2FN", None, 6, "float"),
    DType("float8_e3m4", "f8E3M4", None, 8, "float"),
    DType("float8_e4m3", "f8E4M3", None, 8, "float"),
    DType("float8_e4m3fn", "f8E4M3FN", "F8_E4M3", 8, "float"),
    DType("float8_e4m3fnuz", "f8E4M3FNUZ", "F8_E4M3FNUZ", 8, "float"),
    DType("float8_e4m3b11fnuz", "f8E4M3B11FNUZ", None, 8, "float"),
    DType("float8_e5m2", "f8E5M2", "F8_E5M2", 8, "float"),
    DType("float8_e5m2fnuz", "f8E5M2FNUZ", "F8_E5M2FNUZ", 8, "float"),
    DType("float8_e8m0fnu", "f8E8M0FNU", "F8_E8M0", 8, "float"),
    DType("bfloat16", "bf16", "BF16", 16, "float"),
    *(DType(f"float{n}", f"f{n}", f"F{n}", n, "float") for n in (16, 32, 64)),
    DType("complex64", "complex<f32>", "C64", 64, "complex"),
    DType("complex128", "complex<f64>", None, 128, "complex"),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_MLIR = {dtype.mlir: dtype for dtype in ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL if dtype.safetensors}

HALF_PRECISION = ("bfloat16", "float16")
"""The types that the logic check widens to float32."""

CASTABLE = (*HALF_PRECISION, "float32", "float64")
"""The types that `--dtype` converts."""


def named(name: str) -> DType:
    """The element type that NumPy spells `name`."""
    if name not in BY_NAME:
        raise InputError(f"the element type {name} isn't supported", "Use a numeric or bool type.")
    return BY_NAME[name]


def widened(array: Array) -> Array:
    """f32 for half precision; anything else as it is."""
    return array.astype("float32") if array.dtype.name in HALF_PRECISION else array


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    return named(dtype).itemsize * math.prod(shape)


def describe(dtype: str, shape: Sequence[int | None]) -> str:
    """A type as messages show it: `bfloat16[2, 128]`."""
    return f"{dtype}[{', '.join('?' if size is None else str(size) for size in shape)}]"


def nested(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays under a prefix, so that several sets fit in one dict. `under` reverses it."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    return {
        n.removeprefix(f"{prefix}/"): a for n, a in arrays.items() if n.startswith(f"{prefix}/")
    }
