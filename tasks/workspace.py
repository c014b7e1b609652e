"""DEST while a job writes to it.

    DEST/.hloflow/lock         held by the one job that may write here
    DEST/.hloflow/owner        its token, which workers check: a killed job's may outlive it
    DEST/.hloflow/receipts/    one for each shard that is durable, named by what it was made from
    DEST/.hloflow/scratch/     reference values on their way to validation
    DEST/.hloflow/next/        the new bundle, while DEST still holds the one that it replaces

A new bundle is written in place, and is a bundle once its manifest is.
"""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from hloflow.spec import digests
from hloflow.spec.errors import (
    DoesNotFitError,
    InputError,
    IntegrityError,
    StorageError,
    ValidationError,
    some,
)
from hloflow.spec.manifest import MANIFEST
from hloflow.spec.sizes import format_size
from hloflow.storage import files, lease
from hloflow.storage.bundle import Bundle, is_bundle, matches
from hloflow.storage.store import Shard, Written
from hloflow.tasks.plan.plan import Plan

STATE = ".hloflow"
_FOLDERS = ("programs", "weights", "executables", "reference", "reports", "assets")


@dataclass(frozen=True)
class Workspace:
    dest: str
    root: str
    """Where the bundle's files are written."""
    token: str
    weight_bytes: int

    def state(self, *parts: str) -> str:
        return files.join(self.dest, STATE, *parts)

    def confirm(self) -> None:
        """Raise if another job has taken DEST over."""
        owner = self.state("owner")
        if not files.stat(owner) or files.read_bytes(owner).decode() != self.token:
            raise StorageError(f"another job took over {self.dest}", "Let that one finish.")

    def receipt(self, shard: Shard) -> Written | None:
        url = self.state("receipts", digests.digest_of(shard))
        with suppress(ValueError):
            return Written.model_validate_json(files.read_bytes(url)) if files.stat(url) else None
        return None

    def finished(self, shard: Shard) -> Written | None:
        """What an earlier attempt wrote for this very shard, if it is all still intact."""
        written = self.receipt(shard)
        if written and all(matches(files.join(self.root, p), r) for p, r in written.files.items()):
            return written
        return None

    def record(self, shard: Shard, written: Written) -> None:
        self.confirm()
        url = self.state("receipts", digests.digest_of(shard))
        files.write_bytes(url, written.model_dump_json().encode())


def existing_bundle(dest: str) -> Bundle | IntegrityError | None:
    """The bundle at DEST, or why it can't be opened; None if DEST is free. Else it is refused."""
    if files.stat(dest):
        raise InputError(f"{dest} is a file", "DEST is a folder: choose a new or empty one.")
    if is_bundle(dest):
        try:
            return Bundle.open(dest)
        except IntegrityError as damage:
            return damage
    present = files.top_level(dest)
    ours = {STATE, *_FOLDERS} if STATE in present else set()
    if foreign := sorted(present - ours - {"lost+found"}):
        raise InputError(
            f"{dest} isn't empty, and isn't a bundle: it holds {some(foreign)}",
            "Choose a new or empty folder. --overwrite replaces only a bundle.",
            occupied=True,
        )
    return None


@contextmanager
def claim(dest: str, plan: Plan) -> Iterator[Workspace]:
    """Lock DEST, and clear from it whatever an earlier job left that this one can't use."""
    was_there = not files.is_remote(dest) and os.path.isdir(dest)
    existing_bundle(dest)
    leave = False
    try:
        with lease.exclusive(files.join(dest, STATE, "lock"), dest) as confirm_lock:
            replacing = is_bundle(dest)
            resumed = bool(files.list_files(files.join(dest, STATE, "receipts")))
            root = files.join(dest, STATE, "next") if replacing else dest
            workspace = Workspace(dest, root, uuid.uuid4().hex, plan.weight_bytes)
            try:
                if replacing and not plan.job.options.overwrite:
                    raise InputError(f"another job has just published {dest}", "Run this again.")
                files.write_bytes(workspace.state("owner"), workspace.token.encode())
                kept = _clear_abandoned(workspace, plan.shards)
                _require_disk(dest, plan.projection.disk_bytes - kept)
                yield workspace
                confirm_lock()
                leave = True
            except (InputError, ValidationError, DoesNotFitError) as error:
                # Running it again would end the same way, so nothing half-made is left.
                finished = resumed or files.list_files(workspace.state("receipts"))
                leave = isinstance(error, ValidationError) or not (
                    finished if isinstance(error, DoesNotFitError) else resumed
                )
                if leave:
                    files.remove(workspace.state("owner"))
                    _remove_files(root, keep=())
                raise
            finally:
                if leave:
                    for part in ("next", "scratch", "receipts"):
                        files.remove_tree(workspace.state(part))
    finally:
        if leave:
            files.remove_tree(files.join(dest, STATE))
            if not was_there and not files.is_remote(dest):
                with suppress(OSError):
                    os.rmdir(dest)


def _remove_files(root: str, keep: Collection[str]) -> int:
    """Empty a bundle's own folders but for `keep`, and give the size of what stays."""
    size = 0
    for folder in _FOLDERS:
        for path, info in files.list_files(files.join(root, folder)).items():
            if f"{folder}/{path}" in keep:
                size += info.size
            else:
                files.remove(info.url)
        files.tidy(files.join(root, folder))
    return size


def _clear_abandoned(workspace: Workspace, shards: Sequence[Shard]) -> int:
    wanted = {digests.digest_of(shard): shard for shard in shards}
    keep: set[str] = set()
    for name, info in files.list_files(workspace.state("receipts")).items():
        if name in wanted and (written := workspace.receipt(wanted[name])):
            keep.update(written.files)
        else:
            files.remove(info.url)
    files.remove_tree(workspace.state("scratch"))
    files.tidy(workspace.state())
    return _remove_files(workspace.root, keep)


def _require_disk(dest: str, needed: int) -> None:
    if not files.is_remote(dest) and needed > (free := shutil.disk_usage(dest).free):
        raise DoesNotFitError(
            f"the bundle needs {format_size(needed)} of disk, and {dest} has {format_size(free)}",
            "Free some space, choose another DEST, or store smaller weights with --dtype.",
            needed_bytes=needed,
            available_bytes=free,
        )


def commit(workspace: Workspace, manifest: bytes) -> None:
    """Make it a bundle."""
    workspace.confirm()
    for folder in _FOLDERS:  # A worker that died during this run left its unfinished file.
        files.tidy(files.join(workspace.root, folder))
    # Written aside first: a writer killed in DEST itself would leave a stray file there.
    files.write_bytes(workspace.state(MANIFEST), manifest)
    files.move(workspace.state(MANIFEST), files.join(workspace.root, MANIFEST))
    _finish_swap(workspace.dest)


def recover(dest: str) -> None:
    """Finish the work of a job that was killed after its new bundle was complete."""
    state = files.join(dest, STATE)
    left = files.list_files(state)
    replaced = f"next/{MANIFEST}" in left
    if replaced or (left and is_bundle(dest) and not any(p.startswith("next/") for p in left)):
        with lease.exclusive(files.join(state, "lock"), dest):
            _finish_swap(dest)
            files.remove_tree(state)


def _finish_swap(dest: str) -> None:
    """Move a complete new bundle over the old. If this is cut short, `recover` ends it."""
    staged = files.join(dest, STATE, "next")
    if not is_bundle(staged):
        return
    new = Bundle.open(staged).manifest.files
    files.remove(files.join(dest, MANIFEST))
    for path in new.keys() & files.list_files(staged).keys():
        files.move(files.join(staged, path), files.join(dest, path))
    _remove_files(dest, keep=new)
    files.move(files.join(staged, MANIFEST), files.join(dest, MANIFEST))
