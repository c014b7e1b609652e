"""An export's DEST: made beside it, moved in whole, and recognised again by its receipt."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hloflow.spec import digests
from hloflow.spec.errors import InputError
from hloflow.spec.manifest import FileRecord, RelativePath
from hloflow.spec.signature import Record
from hloflow.storage.bundle.reader import matches, record_of
from hloflow.storage.fs import files, lease
from hloflow.storage.fs.ownership import Owned
from hloflow.tasks.steps.dest.guards import no_empty_folders, require_overwrite

RECEIPT = "hloflow-export.json"

BLANK_SEAL = "hloflow-export-" + "0" * 64
"""An export that is one file holds this once. It becomes a digest of the job and the file."""

_SEAL = re.compile(rb"hloflow-export-[0-9a-f]{64}")


class Receipt(Record):
    job: str
    files: dict[RelativePath, FileRecord]
    validation: Literal["passed", "skipped"] = "skipped"
    checked: str = ""


def _working_name(name: str) -> str:
    return f".hloflow-{digests.digest(os.fsencode(name))[:16]}"


@dataclass(frozen=True)
class Destination:
    url: str
    job: str
    """A digest of what the export is made from."""
    title: str
    marker_file: str | None
    """A file that a folder of this format has; None where DEST is one file."""

    def require_apart_from(self, bundle: str) -> None:
        ours, theirs = (
            files.join(url if files.is_remote(url) else os.path.realpath(url), "")
            for url in (self.url, bundle)
        )
        if ours.startswith(theirs) or theirs.startswith(ours):
            raise InputError(f"{self.url} overlaps the bundle", "Choose a DEST outside it.")

    def is_current(self, *, quick: bool = False) -> bool:
        if self.marker_file is None:
            data = files.read_bytes(self.url) if files.stat(self.url) else b""
            found = _SEAL.search(data)
            return bool(found and found[0] == self._seal(data, found.start()))
        receipt = self.receipt()
        if receipt is None or receipt.job != self.job:
            return False
        listed = ((files.join(self.url, path), r) for path, r in receipt.files.items())
        return all(
            (info := files.stat(url)) and info.size == r.size and (quick or matches(url, r))
            for url, r in listed
        )

    def receipt(self) -> Receipt | None:
        is_folder = self.marker_file and not files.stat(self.url)
        return Receipt.if_whole(files.fetch(files.join(self.url, RECEIPT))) if is_folder else None

    def _owned(self) -> Owned:
        """The files of a folder that its receipt shows to be ours."""
        receipt = self.receipt()
        return Owned.listed(self.url, [RECEIPT, *receipt.files] if receipt else [])

    def _seal(self, data: bytes, start: int) -> bytes:
        around = memoryview(data)[:start], memoryview(data)[start + len(BLANK_SEAL) :]
        return (
            b"hloflow-export-" + digests.digest_of(self.job, *map(digests.digest, around)).encode()
        )

    def require_free(self, overwrite: bool) -> None:
        is_file, held = files.stat(self.url) is not None, files.top_level(self.url)
        if not is_file and not held and (self.marker_file or not os.path.isdir(self.url)):
            return
        if self.marker_file is None:
            ours = is_file and bool(_SEAL.search(files.read_bytes(self.url)))
        else:
            ours = self.receipt() is not None
        if not ours:
            raise InputError(
                f"{self.url} exists, and isn't a {self.title} that hloflow wrote",
                "Choose another DEST, or move it away. --overwrite replaces only our own exports.",
                occupied=True,
            )
        if self.marker_file:
            self._owned().require_nothing_foreign()
        require_overwrite(overwrite, self.url, "something other than this export")

    @contextmanager
    def staging(self, *, streamed: bool = False) -> Iterator[str]:
        """A place to write to, which is gone afterwards whatever happens.

        It is a local path, unless the export is `streamed` to an object store.
        """
        if files.is_remote(self.url) and streamed:
            parent, _, name = self.url.rpartition("/")
            beside = Owned.private(files.join(parent, _working_name(name)))
            with lease.exclusive(f"{self.url}.hloflow-lock", self.url):
                try:
                    beside.clear()
                    yield beside.root
                finally:
                    beside.clear()
            return
        if files.is_remote(self.url):
            with (
                lease.exclusive(f"{self.url}.hloflow-lock", self.url),
                tempfile.TemporaryDirectory(prefix="hloflow-") as scratch,
            ):
                yield os.path.join(scratch, self.url.rpartition("/")[2])
            return
        dest = Path(os.path.realpath(self.url))
        folder = dest.with_name(_working_name(dest.name))
        with no_empty_folders(str(dest.parent)), lease.exclusive(str(folder / "lock"), self.url):
            try:
                # What a killed export left: its new files, and perhaps DEST's old ones.
                with files.explained("write", self.url):
                    if (folder / "old").exists() and not dest.exists():
                        (folder / "old").rename(dest)
                    for part in ("old", "new"):
                        Owned.private(str(folder / part)).clear()
                    (folder / "new").mkdir()
                yield str(folder / "new" / os.path.basename(self.url))
            finally:
                Owned.private(str(folder)).clear()

    def publish(
        self,
        path: str,
        validation: Literal["passed", "skipped"] = "skipped",
        checked: str = "",
        records: dict[str, FileRecord] | None = None,
    ) -> int:
        """Give the export at `path` its receipt, put it at DEST, and say how large it is.

        Its files are read for their `records`, unless those were taken as they were written.
        """
        if self.marker_file is None:
            data = files.read_bytes(path)
            start = data.index(BLANK_SEAL.encode())
            with files.create(path if not files.is_remote(self.url) else self.url) as writer:
                writer.write(memoryview(data)[:start])
                writer.write(self._seal(data, start))
                writer.write(memoryview(data)[start + len(BLANK_SEAL) :])
            if not files.is_remote(self.url):
                files.move(path, os.path.realpath(self.url))
            return len(data)
        records = records or {
            name: record_of(info) for name, info in files.list_files(path).items()
        }
        receipt = Receipt(job=self.job, files=records, validation=validation, checked=checked)
        files.write_bytes(files.join(path, RECEIPT), receipt.model_dump_json(indent=1).encode())
        if files.is_remote(self.url):
            self._upload(path, self.marker_file)
        else:
            files.sync([files.join(path, name) for name in records])
            self._swap(path)
        return sum(record.size for record in records.values())

    def _swap(self, path: str) -> None:
        dest, old = os.path.realpath(self.url), str(Path(path).parent.with_name("old"))
        if os.path.exists(dest):
            files.move(dest, old)
        try:
            files.move(path, dest)
        except BaseException:
            if os.path.exists(old) and not os.path.exists(dest):
                files.move(old, dest)
            raise

    def _upload(self, path: str, marker_file: str) -> None:
        """An object store can't rename a folder.

        The receipt is uploaded first, so that a rerun may replace what an interrupted upload left,
        and the file that readers start from is uploaded last.
        """
        new, old = files.list_files(path), self._owned()
        if marker_file in old:
            old.remove(marker_file)
        old.clear(keep=new)  # Now, while a receipt still lists them.
        try:
            for name in sorted(new, key=lambda name: (name != RECEIPT, name == marker_file)):
                if files.is_remote(path):  # The store copies it, and no byte passes through here.
                    files.move(new[name].url, files.join(self.url, name))
                    continue
                with files.create(files.join(self.url, name)) as writer:
                    for chunk in files.read_chunks(new[name].url, 0, new[name].size):
                        writer.write(chunk)
        except BaseException:
            with suppress(Exception):
                written = Owned.listed(self.url, new)
                written.clear(keep=[RECEIPT])
                written.remove(RECEIPT)
            raise
