"""A bundle's weights as lazy tensors, in whichever store. Whatever is read of them is checked."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from hloflow.spec import digests
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError, IntegrityError, did_you_mean
from hloflow.spec.manifest import Weight
from hloflow.spec.packing import VALUES, part_name
from hloflow.spec.sizes import MIB
from hloflow.storage.bundle.folder import BundleFolder, inside
from hloflow.storage.bundle.safetensors_store import SafetensorsStore
from hloflow.storage.bundle.store import Store
from hloflow.storage.bundle.zarr_store import ZarrStore
from hloflow.storage.fs import files, local
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes
from hloflow.storage.tensors.packed import PackedTensor, decode
from hloflow.storage.tensors.restacked import Unstacked
from hloflow.storage.tensors.weights import Weights

STORES: dict[str, Store] = {"safetensors": SafetensorsStore(), "zarr": ZarrStore()}

_BAND_BYTES = 16 * MIB


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """A weight in a bundle. Index it like an array to read only that part."""

    name: str
    record: Weight
    bundle: BundleFolder = field(repr=False, compare=False)

    def chunks(self) -> Iterator[memoryview]:
        state = xxhash.xxh3_128()
        with self._named():
            for chunk in STORES[self.bundle.manifest.store].chunks(self.bundle, self.record):
                state.update(chunk)
                yield chunk
            self._expect(state.hexdigest())

    def read_row(self, index: int) -> Array:
        return self[index : index + 1]

    def rows(self, start: int, stop: int) -> LazyTensor:
        return _StoredRows(self.dtype, (stop - start, *self.shape[1:]), self, start)

    def read(self) -> Array:
        """The whole tensor, checked against its checksum. It may be a read-only view of a file."""
        return self.checked(self.unchecked())

    def unchecked(self) -> Array:
        return self._read([range(size) for size in self.shape])

    def checked(self, array: Array) -> Array:
        with self._named():
            self._expect(digests.checksum([as_bytes(array)]))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Array:
        """Integers, slices and `...`. A part is checked as the whole is."""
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
            return STORES[self.bundle.manifest.store].read(self.bundle, self.record, region)

    def _expect(self, checksum: str) -> None:
        if checksum != self.record.checksum:
            raise self.bundle.changed(self.record)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            with self.bundle.reading(self.record.path):
                yield
        except IntegrityError as error:
            error.details["first_failure"] = self.name
            raise


@dataclass(frozen=True)
class _StoredRows(LazyTensor):
    whole: StoredTensor
    start: int

    def chunks(self) -> Iterator[memoryview]:
        step = max(_BAND_BYTES * self.shape[0] // max(self.nbytes, 1), 1)
        for first in range(self.start, stop := self.start + self.shape[0], step):
            yield as_bytes(self.whole[first : min(first + step, stop)])


@dataclass(frozen=True)
class StoredPacked(PackedTensor):
    """A packed weight in a bundle. Index it like an array to decode only those rows."""

    parts: Mapping[str, StoredTensor]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Array:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if not self.by_rows or not isinstance(first, int | np.integer | slice):
            return np.asarray(self.read()[key])
        rows = np.asarray(range(self.shape[0])[first], int)
        start, stop = (int(rows.min()), int(rows.max()) + 1) if rows.size else (0, 1)
        decoded = decode(self.packing, self.parts[VALUES][start:stop], start, self.small_parts())
        picked = rows - start if rows.ndim else int(rows) - start
        return np.asarray(self.arranged(decoded)[picked][(*[slice(None)] * rows.ndim, *rest)])


class UnknownWeightError(InputError, KeyError):
    __str__ = InputError.__str__


class StoredWeights(Weights[StoredTensor]):
    """The tensors that the store holds and the programs take."""

    def __init__(self, bundle: BundleFolder) -> None:
        self.bundle, self._names = bundle, bundle.manifest.weights

    def __getitem__(self, name: str) -> StoredTensor:
        record = self.bundle.manifest.weights.get(name)
        if record is None:
            raise UnknownWeightError(f"the bundle has no weight {name}", did_you_mean(name, self))
        return StoredTensor(record.dtype, record.shape, name, record, self.bundle)

    def _stack(self, tensors: Sequence[StoredTensor]) -> Array:
        """Those that follow each other in a file are read as one, so they can be mapped."""
        first, record = tensors[0], tensors[0].record
        places = [(each.record.path, each.record.offset) for each in tensors]
        start = record.offset or 0
        if places != [(record.path, start + n * record.nbytes) for n in range(len(tensors))]:
            return super()._stack(tensors)
        shape = (len(tensors), *first.shape)
        stack = replace(first, shape=shape, record=record.replace(shape=shape)).unchecked()
        for number, tensor in enumerate(tensors):
            tensor.checked(stack[number, ...])
        return stack

    def read_ahead(self, names: Iterable[str]) -> None:
        """Start bringing these into the page cache, where they are spans of local files."""
        if not files.is_remote(self.bundle.root):
            root, records = self.bundle.root, (self[name].record for name in names)
            placed = (record for record in records if record.offset is not None)
            spans = [(inside(root, r.path), r.offset or 0, r.nbytes) for r in placed]
            local.read_ahead(spans, self.bundle.maps_weights)


class ModelWeights(Weights[StoredTensor | StoredPacked]):
    """A bundle's weights by the model's own names. One that is packed stands for its parts."""

    def __init__(self, bundle: BundleFolder) -> None:
        self._stored, self._packed = StoredWeights(bundle), bundle.manifest.packed
        owners = bundle.manifest.part_owners
        self._names = dict.fromkeys(owners.get(name, name) for name in self._stored)

    def __getitem__(self, name: str) -> StoredTensor | StoredPacked:
        if not (packing := self._packed.get(name)):
            return self._stored[name]
        parts = {path: self._stored[part_name(name, path)] for path in packing.paths}
        return StoredPacked(packing.dtype, packing.shape, packing, parts)


def source_weights(bundle: BundleFolder) -> Weights[StoredTensor | StoredPacked | Unstacked]:
    """A bundle's weights by the model's own names, and in its own shapes."""
    stored, stacked = ModelWeights(bundle), bundle.manifest.stacked
    if not stacked:
        return stored
    own = {n: Unstacked(stored[n].dtype, how.shape, stored[n], how) for n, how in stacked.items()}
    return Weights({name: own.get(name) or stored[name] for name in stored})
