"""A bundle's files, read only through its manifest and checked against it."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import blake3
import numpy as np
import xxhash

from hloflow.spec import digests
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError, IntegrityError, did_you_mean, some
from hloflow.spec.manifest import MANIFEST, FileRecord, Manifest, Weight
from hloflow.storage import files, local
from hloflow.storage.backend import FileInfo
from hloflow.storage.store import find_store
from hloflow.storage.tensors import LazyTensor, as_bytes

_REPAIR = "Copy the bundle again, or convert again with --overwrite."


def is_bundle(url: str) -> bool:
    return files.stat(files.join(url, MANIFEST)) is not None


def record_of(file: FileInfo) -> FileRecord:
    hasher = blake3.blake3()
    for chunk in files.read_chunks(file.url, 0, file.size):
        hasher.update(chunk)
    return FileRecord(size=file.size, digest=hasher.hexdigest())


def matches(url: str, record: FileRecord) -> bool:
    """Whether the file is there, with just the recorded bytes."""
    file = files.stat(url)
    return file is not None and file.size == record.size and record_of(file) == record


@dataclass(frozen=True)
class Bundle:
    """A manifest and the folder that it describes."""

    root: str
    manifest: Manifest = field(repr=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        root = files.absolute(os.fspath(path))
        if not is_bundle(root):
            there = files.is_remote(root) or os.path.exists(root)
            raise InputError(
                f"{root} isn't a bundle: it has no {MANIFEST}"
                if there
                else f"{root} doesn't exist",
                "Pass the DEST of a finished `hloflow convert`.",
            )
        url = _inside(root, MANIFEST)
        return cls(root, Manifest.decode(files.read_bytes(url), url))

    @property
    def weights(self) -> Weights:
        return Weights(self)

    def locate(self, path: str) -> FileInfo:
        """A listed file, known to be inside the bundle and of the recorded size."""
        record = self.manifest.files.get(path)
        if record is None:
            raise self.damaged(path, "isn't listed in the manifest")
        info = files.stat(_inside(self.root, path))
        if info is None:
            raise self.damaged(path, "is missing")
        if info.size != record.size:
            raise self.damaged(path, f"has {info.size} bytes and should have {record.size}")
        return info

    def read_into(self, path: str, buffer: memoryview) -> None:
        """Fill `buffer` with a whole file, checked against its digest."""
        files.read_into(self.locate(path).url, 0, buffer)
        if digests.digest(buffer) != self.manifest.files[path].digest:
            raise self.damaged(path, "doesn't match its digest")

    def read(self, path: str) -> bytes:
        buffer = bytearray(self.locate(path).size)
        self.read_into(path, memoryview(buffer))
        return bytes(buffer)

    def program(self, key: str) -> bytes:
        return self.read(self.manifest.programs[key])

    def verify(self) -> None:
        """Check every file against the manifest, and name all that differ."""

        def fault(path: str) -> str | None:
            try:
                url = self.locate(path).url
            except IntegrityError as error:
                return str(error.details["cause"])
            intact = matches(url, self.manifest.files[path])
            return None if intact else "doesn't match its digest"

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            found = dict(
                zip(self.manifest.files, pool.map(fault, self.manifest.files), strict=True)
            )
        if faults := {path: cause for path, cause in found.items() if cause}:
            listed = some((f"{path} {cause}" for path, cause in faults.items()), most=10)
            raise IntegrityError(f"{self.root} is damaged: {listed}", _REPAIR, damaged=list(faults))

    def damaged(self, path: str, cause: str) -> IntegrityError:
        url = files.join(self.root, path)
        return IntegrityError(f"{url} {cause}", _REPAIR, damaged=[path], cause=cause)


def _inside(root: str, path: str) -> str:
    url = files.join(root, path)
    if not files.is_remote(url):
        real_root = os.path.realpath(root)
        if os.path.commonpath([real_root, os.path.realpath(url)]) != real_root:
            cause = "is a link that leads outside the bundle"
            fix = "Copy the bundle with its links resolved (cp -rL)."
            raise IntegrityError(f"{url} {cause}", fix, damaged=[path], cause=cause)
    return url


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """A weight in a bundle. Index it like an array to read only that part."""

    name: str
    record: Weight
    bundle: Bundle = field(repr=False, compare=False)

    def chunks(self) -> Iterator[memoryview]:
        state = xxhash.xxh3_128()
        with self._named():
            for chunk in find_store(self.bundle.manifest.store).chunks(self.bundle, self.record):
                state.update(chunk)
                yield chunk
            self._expect(state.hexdigest())

    def read(self) -> Array:
        """The whole tensor, checked against its checksum. It may be a read-only view of a file."""
        array = self._read([range(size) for size in self.shape])
        with self._named():
            self._expect(digests.checksum([as_bytes(array)]))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Array:
        """Integers, slices and `...`. Part of a safetensors file has no digest to be checked by."""
        keys = list(key) if isinstance(key, tuple) else [key]
        at = keys.index(...) if ... in keys else len(keys)
        keys[at : at + 1] = [slice(None)] * (len(self.shape) - len(keys) + (... in keys))
        if len(keys) != len(self.shape):
            raise IndexError(f"{self.name} has only {len(self.shape)} dimensions")
        region: list[range] = []
        then: list[int | slice] = []
        for item, size in zip(keys, self.shape, strict=True):
            if isinstance(item, slice):
                picked = range(size)[item]
                ends = sorted((picked[0], picked[-1])) if picked else (0, -1)
                region.append(range(ends[0], ends[1] + 1))
                then.append(slice(None, None, picked.step))
            else:
                position = range(size)[operator.index(item)]
                region.append(range(position, position + 1))
                then.append(0)
        whole = tuple(map(len, region)) == self.shape
        return (self.read() if whole else self._read(region))[(*then, ...)]

    def _read(self, region: list[range]) -> Array:
        with self._named():
            return find_store(self.bundle.manifest.store).read(self.bundle, self.record, region)

    def _expect(self, checksum: str) -> None:
        if checksum != self.record.checksum:
            raise self.bundle.damaged(self.record.path, f"is damaged: {self.name} has changed")

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except IntegrityError as error:
            error.details["first_failure"] = self.name
            raise


class UnknownWeightError(InputError, KeyError):
    __str__ = InputError.__str__


@dataclass(frozen=True)
class Weights(Mapping[str, StoredTensor]):
    """A bundle's weights by name. Nothing is read until a tensor is."""

    bundle: Bundle

    def __getitem__(self, name: str) -> StoredTensor:
        record = self.bundle.manifest.weights.get(name)
        if record is None:
            raise UnknownWeightError(f"the bundle has no weight {name}", did_you_mean(name, self))
        return StoredTensor(record.dtype, record.shape, name, record, self.bundle)

    def read_ahead(self, names: Iterable[str]) -> None:
        """Start bringing these into the page cache, where they are spans of local files."""
        if not files.is_remote(self.bundle.root):
            records = (self[name].record for name in names)
            spans = [
                (_inside(self.bundle.root, record.path), record.offset, record.nbytes)
                for record in records
                if record.offset is not None
            ]
            local.read_ahead(spans)

    def __iter__(self) -> Iterator[str]:
        return iter(self.bundle.manifest.weights)

    def __len__(self) -> int:
        return len(self.bundle.manifest.weights)
