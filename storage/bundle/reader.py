"""A bundle's files, read only through its manifest and checked against it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import blake3

from hloflow.spec import digests
from hloflow.spec.errors import InputError, IntegrityError, StorageError, some
from hloflow.spec.manifest import MANIFEST, FileRecord, Manifest, Weight
from hloflow.storage.bundle import folder
from hloflow.storage.bundle.store import find_store
from hloflow.storage.bundle.weights import StoredWeights
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo

_REPAIR = "Copy the bundle again, or convert again with --overwrite."
_FOREIGN = "isn't listed in the manifest"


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
    learnt_blocks: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """By a weight's checksum, those of its blocks, where the manifest has none."""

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
        return cls(root, folder.read_manifest(root))

    @property
    def weights(self) -> StoredWeights:
        return StoredWeights(self)

    def locate(self, path: str) -> FileInfo:
        """A listed file, known to be inside the bundle and of the recorded size."""
        record = self.manifest.files.get(path)
        if record is None:
            raise self.damaged(path, _FOREIGN)
        info = files.stat(folder.inside(self.root, path))
        if info is None:
            raise self.damaged(path, "is missing")
        if info.size != record.size:
            raise self.damaged(path, f"has {info.size} bytes and should have {record.size}")
        return info

    def read_into(self, path: str, buffer: memoryview) -> None:
        """Fill `buffer` with a whole file, checked against its digest."""
        with self.reading(path):
            files.read_into(self.locate(path).url, 0, buffer)
            if digests.digest(buffer) != self.manifest.files[path].digest:
                raise self.damaged(path, "doesn't match its digest")

    def read(self, path: str) -> bytes:
        with self.reading(path):
            buffer = bytearray(self.locate(path).size)
        self.read_into(path, memoryview(buffer))
        return bytes(buffer)

    def program(self, key: str) -> bytes:
        return self.read(self.manifest.programs[key])

    def verify(self) -> None:
        """Check every file against the manifest, and name all that differ or don't belong."""
        with self.reading(MANIFEST):
            self._verify(skipped=())

    def verify_for_validation(self) -> None:
        """`verify`, but for the bytes that running the main function reads, and so checks."""
        stages = next(iter(self.manifest.functions.values())).stages
        read = {
            (a.name, a.index) for stage in stages for a in stage.arguments if a.kind == "weight"
        }
        with self.reading(MANIFEST):
            self._verify(skipped=find_store(self.manifest.store).checked_by_reading(self))
        for name, weight in self.manifest.weights.items():
            layers = range(weight.shape[0] if weight.shape else 1)
            if (name, None) not in read and any((name, index) not in read for index in layers):
                self.weights[name].checksum()

    def _verify(self, skipped: Collection[str]) -> None:
        def fault(path: str) -> str | None:
            try:
                url = self.locate(path).url
            except IntegrityError as error:
                return str(error.details["cause"])
            intact = path in skipped or matches(url, self.manifest.files[path])
            return None if intact else "doesn't match its digest"

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            found = zip(self.manifest.files, pool.map(fault, self.manifest.files), strict=True)
            faults = {path: cause for path, cause in found if cause}
        # Stock tools would read a stray shard or chunk as part of the weights.
        foreign = folder.owned(self.root, self.manifest).foreign()
        if every := faults | dict.fromkeys(foreign, _FOREIGN):
            listed = some((f"{path} {cause}" for path, cause in every.items()), most=10)
            raise IntegrityError(
                f"{self.root} is damaged: {listed}",
                "Move what isn't listed out of the bundle's folders." if foreign else "",
                _REPAIR if faults else "",
                damaged=list(every),
            )

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Tell a read that fails because of `--overwrite` from one that meets damage."""
        try:
            yield
        except (IntegrityError, InputError, StorageError, ValueError):
            # In this order, since a swap ends by replacing the manifest.
            if folder.is_swapping(self.root):
                raise IntegrityError(
                    f"{self.root} is being replaced by another bundle",
                    "Open it again. If the job that replaces it was killed, run that job again.",
                    damaged=[path],
                    replaced=True,
                ) from None
            if folder.holds_another(self.root, self.manifest):
                raise IntegrityError(
                    f"{self.root} was replaced by another bundle after it was opened",
                    "Open it again.",
                    damaged=[path],
                    replaced=True,
                ) from None
            raise

    def damaged(self, path: str, cause: str) -> IntegrityError:
        url = files.join(self.root, path)
        return IntegrityError(f"{url} {cause}", _REPAIR, damaged=[path], cause=cause)

    def changed(self, weight: Weight) -> IntegrityError:
        name = next(name for name, each in self.manifest.weights.items() if each == weight)
        return self.damaged(weight.path, f"is damaged: {name} has changed")
