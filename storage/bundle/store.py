"""What a weight store offers, and what their writers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import blake3
import xxhash

from hloflow.spec.dtypes import Array
from hloflow.spec.manifest import FileRecord, Weight
from hloflow.spec.signature import Record
from hloflow.storage.bundle.folder import BundleFolder
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import Writer
from hloflow.storage.tensors.lazy import LazyTensor

Region = Sequence[range]
"""A box inside a tensor: one range of step 1 for each dimension."""


@dataclass(frozen=True)
class Shard:
    """Tensors that one worker writes, and that are finished or redone together."""

    name: str
    tensors: Mapping[str, LazyTensor]
    paths: Mapping[str, str]
    """Where in the bundle each tensor goes."""
    splits: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For tensors that are split over devices, the number of parts along each dimension."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class WrittenShard(Record):
    """What writing a shard made."""

    weights: dict[str, Weight]
    files: dict[str, FileRecord]


class Store(ABC):
    @abstractmethod
    def lay_out(self, groups: Sequence[Mapping[str, LazyTensor]]) -> list[Shard]:
        """Give each group of tensors its place in the bundle."""

    @abstractmethod
    def write(self, root: str, shard: Shard, advance: Callable[[int], None]) -> WrittenShard:
        """Stream a shard into the bundle at `root`, durably, reporting bytes as they go."""

    @abstractmethod
    def index(self, weights: Mapping[str, Weight]) -> dict[str, bytes]:
        """The small files, by path, that let stock tools find the weights."""

    @abstractmethod
    def chunks(self, bundle: BundleFolder, weight: Weight) -> Iterator[memoryview]:
        """A stored tensor's C-ordered bytes, in bounded pieces."""

    @abstractmethod
    def read(self, bundle: BundleFolder, weight: Weight, region: Region) -> Array:
        """A box of a stored tensor, reading as little else as the format allows.

        A part of a tensor is checked here, since the tensor's checksum covers only the whole.
        """

    @abstractmethod
    def checked_by_reading(self, bundle: BundleFolder) -> set[str]:
        """The files in which any damage is noticed by reading every weight."""


class HashingWriter:
    """Takes a file's digest from the bytes on their way out."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._hasher = blake3.blake3()
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self._hasher.update(data)
        self._writer.write(data)
        self.size += len(data)

    @property
    def record(self) -> FileRecord:
        return FileRecord(size=self.size, digest=self._hasher.hexdigest())


@contextmanager
def create_hashed(url: str, *, durable: bool = True) -> Iterator[HashingWriter]:
    with files.create(url, durable=durable) as writer:
        yield HashingWriter(writer)


def write_recorded(root: str, contents: Mapping[str, bytes]) -> dict[str, FileRecord]:
    """Write small files below `root`, and give their manifest entries."""
    records = {}
    for path, data in contents.items():
        with create_hashed(files.join(root, path), durable=False) as writer:
            writer.write(data)
        records[path] = writer.record
    files.sync([files.join(root, path) for path in contents])
    return records


class TensorStream:
    """A tensor's chunks, checksummed and counted as they pass."""

    def __init__(self, tensor: LazyTensor, advance: Callable[[int], None]) -> None:
        self.tensor, self._advance = tensor, advance
        self._state = xxhash.xxh3_128()

    def __iter__(self) -> Iterator[memoryview]:
        size = 0
        for chunk in self.tensor.chunks():
            self._state.update(chunk)
            size += len(chunk)
            yield chunk
            self._advance(len(chunk))
        if size != self.tensor.nbytes:
            raise ValueError(f"{self.tensor!r} gave {size} bytes for {self.tensor.nbytes}")

    @property
    def checksum(self) -> str:
        return self._state.hexdigest()
