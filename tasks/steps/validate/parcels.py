"""Arrays on their way from one part of a proof to another, each in exactly its own type."""

import json

import numpy as np
from pydantic import Field

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import StorageError
from hloflow.spec.signature import Record
from hloflow.spec.sizes import MIB
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import as_bytes

TRAVELLING_BYTES = 256 * MIB
"""The most that the driver holds of parcels that have a file too."""


class Parcel(Record):
    """A file of the scratch folder, or the bytes themselves, which then travel with the tasks.

    In an object store it has both at first: the file is for a job that resumes.
    """

    checksum: str
    size: int
    url: str | None = None
    data: bytes = Field(default=b"", exclude=True, repr=False)

    @classmethod
    def of(cls, arrays: Arrays, url: str | None) -> "Parcel":
        head = json.dumps([(name, a.dtype.name, a.shape) for name, a in arrays.items()]).encode()
        parts: list[bytes | memoryview] = [head + b"\n", *map(as_bytes, arrays.values())]
        parcel = cls(checksum=digests.checksum(parts), size=sum(map(len, parts)), url=url)
        if url:
            with files.create(url) as writer:
                for part in parts:
                    writer.write(part)
        travels = not url or (files.is_remote(url) and parcel.size <= TRAVELLING_BYTES // 2)
        return parcel.replace(data=b"".join(parts)) if travels else parcel

    @property
    def is_there(self) -> bool:
        return bool(self.url and (file := files.stat(self.url)) and file.size == self.size)

    def open(self) -> Arrays:
        data = bytearray(self.data or self.size)
        if self.url and not self.data:
            files.read_into(self.url, 0, memoryview(data))
        if digests.checksum([memoryview(data)]) != self.checksum:
            raise StorageError(
                f"{self.url} changed after it was written", "Delete it, and run again."
            )
        arrays, at = {}, data.index(b"\n") + 1
        for name, dtype, shape in json.loads(data[:at]):
            raw = np.frombuffer(data, np.uint8, dtypes.byte_size(dtype, shape), at)
            arrays[name], at = (
                raw.copy().view(dtypes.named(dtype).numpy).reshape(shape),
                at + len(raw),
            )
        return arrays
