"""Arrays on their way from one task to another, as safetensors."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from pydantic import ConfigDict, Field

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import StorageError
from hloflow.spec.signature import Record
from hloflow.spec.sizes import KIB, MIB
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import AbsentTensor, as_bytes

Groups = Mapping[str, Arrays]

_WORTH_A_FILE_BYTES = 256 * KIB
_WORTH_MAPPING_BYTES = 16 * MIB
"""A mapping keeps a file open, and a task may read many small ones."""


class ArrayFile(Record):
    """Groups of arrays. Their bytes travel with it if they are few, or no folder is shared."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    groups: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = Field(default={}, repr=False)
    """Each array's type and shape. safetensors lacks some types, and takes them as bytes."""
    checksum: str = ""
    size: int = 0
    url: str | None = None
    data: bytes = Field(default=b"", repr=False)

    @classmethod
    def of(cls, groups: Groups, url: str | None) -> ArrayFile:
        arrays = {
            f"{group}/{n}": array for group, own in groups.items() for n, array in own.items()
        }
        head = encode_header({n: AbsentTensor(a.dtype.name, a.shape) for n, a in arrays.items()})
        parts: list[bytes | memoryview] = [head, *map(as_bytes, arrays.values())] if arrays else []
        listed = {
            g: {n: (a.dtype.name, a.shape) for n, a in own.items()} for g, own in groups.items()
        }
        made = cls(groups=listed, checksum=digests.checksum(parts), size=sum(map(len, parts)))
        if not url or made.size <= _WORTH_A_FILE_BYTES:
            return made.replace(data=b"".join(parts))
        with files.create(url) as writer:
            for part in parts:
                writer.write(part)
        return made.replace(url=url)

    @property
    def is_there(self) -> bool:
        return not self.url or bool((file := files.stat(self.url)) and file.size == self.size)

    def open(self) -> dict[str, Arrays]:
        """Views of one buffer, in which the arrays lie in order after the header."""
        data = self._bytes()
        if self.size and digests.checksum([data.data]) != self.checksum:
            raise StorageError(
                f"{self.url} changed after it was written", "Delete it, and run again."
            )
        found: dict[str, Arrays] = {group: {} for group in self.groups}
        at = 8 + int.from_bytes(data[:8].data, "little")
        for group, own in self.groups.items():
            for name, (dtype, shape) in own.items():
                array = np.frombuffer(data, dtypes.named(dtype).numpy, math.prod(shape), at)
                found[group][name] = np.require(array.reshape(shape), requirements="A")
                at += array.nbytes
        return found

    def _bytes(self) -> Array:
        """A large local file is mapped, and takes no memory unless an array is changed."""
        if self.url and self.size > _WORTH_MAPPING_BYTES and not files.is_remote(self.url):
            with files.explained("read", self.url):
                return np.asarray(np.memmap(self.url, np.uint8, "c"))
        data = files.read_bytes(self.url) if self.url else self.data
        return np.frombuffer(bytearray(data), np.uint8)
