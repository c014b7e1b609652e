"""A bundle's files, read only through its manifest and checked against it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import blake3

from hloflow.spec.errors import InputError, IntegrityError, StorageError, did_you_mean, some
from hloflow.spec.manifest import MANIFEST, FileRecord
from hloflow.spec.series import Pointer
from hloflow.storage.bundle import folder, ledger, signature
from hloflow.storage.bundle.weights import STORES, StoredWeights
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo

Advance = Callable[[int], None]
"""Called with a count of bytes as they are read, from any thread."""

_SWAP_SECONDS = 30
_RENAME = "Put the promoted bundle back, or choose the name's bundle with `hloflow promote`."


def _unheard(_: int) -> None: ...


def is_bundle(url: str) -> bool:
    return files.stat(files.join(url, MANIFEST)) is not None


def record_of(file: FileInfo, advance: Advance = _unheard) -> FileRecord:
    hasher = blake3.blake3()
    for chunk in files.read_chunks(file.url, 0, file.size):
        hasher.update(chunk)
        advance(len(chunk))
    return FileRecord(size=file.size, digest=hasher.hexdigest())


def matches(url: str, record: FileRecord, advance: Advance = _unheard) -> bool:
    """Whether the file is there, with just the recorded bytes."""
    file = files.stat(url)
    return file is not None and file.size == record.size and record_of(file, advance) == record


class Bundle(folder.BundleFolder):
    """A manifest and the folder that it describes."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        """`path` may end in a name, such as `prod`. The bundle stays the one that it named."""
        root = files.absolute(os.fspath(path))
        if not is_bundle(root):
            if pointer := ledger.pointer_of(root):
                return cls.named(root, pointer)
            if ledger.split(root)[1] in (known := ledger.beside(root)).pruned:
                raise InputError(f"{root} was pruned", "Convert its source again.")
            with suppress(StorageError):  # Credentials may reach only the bundle.
                parent, name = ledger.split(root)
                if files.scheme(root) != "hf" and name in ledger.listed_names(parent):
                    ledger.require_nothing_lost(parent)
            there = files.is_remote(root) or os.path.exists(root)
            cause = f"isn't a bundle: it has no {MANIFEST}" if there else "doesn't exist"
            near = did_you_mean(ledger.split(root)[1], known.names)
            fix = near or "Pass the DEST of a finished `hloflow convert`."
            raise InputError(f"{root} {cause}", fix)
        return cls(root, folder.read_manifest(root))

    @classmethod
    def named(cls, url: str, pointer: Pointer) -> Bundle:
        """The bundle that the name at `url` was given to, and no other that has taken its place."""
        parent, name = ledger.split(url)
        if not is_bundle(root := files.join(parent, pointer.bundle)):
            raise InputError(f"{name} points to {root}, where there is no bundle", _RENAME)
        manifest = folder.read_manifest(root)
        if manifest.weights_digest != pointer.weights:
            cause = "has other weights than the one that was promoted"
        elif manifest.validation.status != "passed":
            cause = "wasn't validated, unlike the one that was promoted"
        else:
            return cls(root, manifest)
        raise IntegrityError(
            f"{name} points to {root}, and the bundle there {cause}", _RENAME, damaged=[MANIFEST]
        )

    def for_serving(self) -> Bundle:
        """The same bundle, whose weights are read into this process's own memory."""
        return replace(self, serving=True, kept={})

    @property
    def weights(self) -> StoredWeights:
        return StoredWeights(self)

    @property
    def file_bytes(self) -> int:
        """Of every file that the manifest lists."""
        return sum(record.size for record in self.manifest.files.values())

    def program(self, key: str) -> bytes:
        return self.read(self.manifest.programs[key])

    def asset(self, name: str) -> bytes | None:
        return self.read(path) if (path := f"assets/{name}") in self.manifest.files else None

    def verify(self, advance: Advance = _unheard) -> None:
        """Check every file against the manifest, and name all that differ or don't belong."""
        with self.reading(MANIFEST):
            self._verify((), advance)

    @classmethod
    def open_signed(
        cls, path: str | os.PathLike[str], key: str | os.PathLike[str], advance: Advance = _unheard
    ) -> Bundle:
        """Only if it holds just what this public key signed. A swap under way is waited for."""
        deadline = time.monotonic() + _SWAP_SECONDS
        while True:
            bundle = cls.open(path)
            try:
                signature.require_signed(bundle, os.fspath(key), advance)
                return bundle
            except IntegrityError as error:
                if not error.details.get("replaced") or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def verify_for_validation(self) -> None:
        """`verify`, but for the bytes that running any function reads, and so checks."""
        each = (function.stages for function in self.manifest.functions.values())
        operands = ([a for stage in stages for a in stage.weights.values()] for stages in each)
        taken = ({(name, a.index) for a in own for name in a.names} for own in operands)
        read = set.intersection(*taken)
        with self.reading(MANIFEST):
            self._verify(skipped=STORES[self.manifest.store].checked_by_reading(self))
        for name, weight in self.manifest.weights.items():
            layers = range(weight.shape[0] if weight.shape else 1)
            if (name, None) not in read and any((name, index) not in read for index in layers):
                self.weights[name].checksum()

    def _verify(self, skipped: Collection[str], advance: Advance = _unheard) -> None:
        def fault(path: str) -> str | None:
            try:
                url = self.locate(path).url
            except IntegrityError as error:
                return str(error.details["cause"])
            intact = path in skipped or matches(url, self.manifest.files[path], advance)
            return None if intact else "doesn't match its digest"

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            found = zip(self.manifest.files, pool.map(fault, self.manifest.files), strict=True)
            faults = {path: cause for path, cause in found if cause}
        # Stock tools would read a stray shard or chunk as part of the weights.
        foreign = folder.owned(self.root, self.manifest).foreign()
        foreign = [path for path in foreign if path.partition("/")[0] not in signature.GIT_NAMES]
        if every := faults | dict.fromkeys(foreign, folder.FOREIGN):
            listed = some((f"{path} {cause}" for path, cause in every.items()), most=10)
            raise IntegrityError(
                f"{self.root} is damaged: {listed}",
                "Move what isn't listed out of the bundle's folders." if foreign else "",
                folder.REPAIR if faults else "",
                damaged=list(every),
            )
