"""Registers the element types that zarr-python lacks, under the zarr extensions' names.

zarr imports this through hloflow's entry points; nothing of ours does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from zarr.core.buffer.cpu import Buffer
from zarr.core.dtype import ZDType, data_type_registry
from zarr.core.dtype.common import DataTypeValidationError, HasEndianness, HasItemSize

from hloflow.spec import dtypes

# zarr 3.1 lists its "zarr.data_type" entry points and never loads them. It does load those of
# "zarr.buffer" before it reads any metadata, so we offer its own Buffer there, to be imported.
__all__ = ["BFloat16", "Buffer"]


@dataclass(frozen=True, kw_only=True)
class _Extension(ZDType[Any, Any], HasItemSize):  # type: ignore[misc]
    native: ClassVar[np.dtype[Any]]

    @property
    def item_size(self) -> int:
        return self.native.itemsize

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        if dtype != cls.native:
            raise DataTypeValidationError(f"{dtype} isn't {cls.native}")
        return cls()

    def to_native_dtype(self) -> Any:
        return self.native

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        raise DataTypeValidationError(f"{cls.native} needs zarr format 3")

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        if data != cls.native.name:
            raise DataTypeValidationError(f"{data} isn't {cls.native}")
        return cls()

    def to_json(self, zarr_format: int) -> Any:
        return self.native.name

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: object) -> Any:
        return self.native.type(data)

    def default_scalar(self) -> Any:
        return self.native.type(0)

    def from_json_scalar(self, data: Any, *, zarr_format: int) -> Any:
        if isinstance(data, str) and data.startswith("0x"):
            return np.array(int(data, 16), f"u{self.item_size}").view(self.native)[()]
        return self.native.type(float(data) if isinstance(data, str) else data)

    def to_json_scalar(self, data: Any, *, zarr_format: int) -> Any:
        if not dtypes.named(self.native.name).inexact:
            return int(data)
        value = float(data)
        names = {math.inf: "Infinity", -math.inf: "-Infinity"}
        return "NaN" if math.isnan(value) else names.get(value, value)


def _register(dtype: dtypes.DType) -> type:
    bases = (_Extension, HasEndianness) if dtype.itemsize > 1 else (_Extension,)
    fields = {
        "native": dtype.numpy,
        "dtype_cls": type(dtype.numpy),
        "_zarr_v3_name": dtype.name,
        "__module__": __name__,
    }
    made: type = dataclass(frozen=True, kw_only=True)(type(dtype.name, bases, fields))
    if dtype.name not in data_type_registry.contents:
        data_type_registry.register(dtype.name, made)
    globals()[dtype.name] = made  # So that arrays of this type can be pickled.
    return made


_TYPES = {dtype.name: _register(dtype) for dtype in dtypes.ALL if not hasattr(np, dtype.name)}
BFloat16 = _TYPES["bfloat16"]
