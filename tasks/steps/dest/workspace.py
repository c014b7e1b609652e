"""DEST while a job writes to it.

    DEST/.hloflow/lock         held by the one job that may write here
    DEST/.hloflow/owner        its token, which workers check: a killed job's may outlive it
    DEST/.hloflow/receipts/    one for each shard that is durable, named by what it was made from
    DEST/.hloflow/scratch/     values on their way between checks, and the finished checks
    DEST/.hloflow/codes/       what --quantize has chosen, until it is packed and checked
    DEST/.hloflow/next/        the new bundle, while DEST still holds the one that it replaces

A new bundle is written in place, and is a bundle once its manifest is. Until then `owner` is what
shows that the files in DEST are ours.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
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
from hloflow.spec.manifest import MANIFEST, Manifest, seal_of
from hloflow.spec.series import NAMES_FILE
from hloflow.storage.bundle import folder, ledger
from hloflow.storage.bundle.folder import CODES, FOLDERS, NEXT, STATE
from hloflow.storage.bundle.reader import Bundle, is_bundle, matches
from hloflow.storage.bundle.signature import SIGNATURE, is_ours
from hloflow.storage.bundle.store import Shard, WrittenShard
from hloflow.storage.fs import files, lease
from hloflow.storage.fs.ownership import Owned, is_system_file
from hloflow.tasks.steps.dest.attempts import forget_failure, record_failure
from hloflow.tasks.steps.dest.guards import (
    no_empty_folders,
    remove_if_empty,
    require_disk,
    require_writable,
)
from hloflow.tasks.steps.plan.plan import Plan

_STATE_NAMES = re.compile(
    r"(?s)lock|owner|manifest\.json|model\.sig|reach-.+|(receipts|scratch|codes|next)/.+"
)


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
        if files.fetch(self.state("owner")) != self.token.encode():
            raise StorageError(f"another job took over {self.dest}", "Let that one finish.")

    def receipt(self, shard: Shard) -> WrittenShard | None:
        return WrittenShard.if_whole(files.fetch(self.state("receipts", digests.digest_of(shard))))

    def finished(self, shard: Shard) -> WrittenShard | None:
        """What an earlier attempt wrote for this very shard, if it is all still intact."""
        written = self.receipt(shard)
        if written and all(matches(files.join(self.root, p), r) for p, r in written.files.items()):
            return written
        return None

    def record(self, shard: Shard, written: WrittenShard) -> None:
        self.confirm()
        url = self.state("receipts", digests.digest_of(shard))
        files.write_bytes(url, written.model_dump_json().encode())


def _state(dest: str) -> Owned:
    return Owned.named(files.join(dest, STATE), _STATE_NAMES)


def existing_bundle(dest: str) -> Bundle | IntegrityError | None:
    """The bundle at DEST, or why it can't be opened; None if DEST is free. Else it is refused."""
    if files.stat(dest):
        raise InputError(f"{dest} is a file", "DEST is a folder: choose a new or empty one.")
    if is_bundle(dest):
        # During a swap the folder has files of two bundles. Its job holds the lock, and will
        # finish.
        if not folder.is_swapping(dest):
            folder.owned(dest, _manifest(dest)).require_nothing_foreign()
        try:
            return Bundle.open(dest)
        except IntegrityError as damage:
            return damage
    begun = (*FOLDERS, SIGNATURE) if files.stat(files.join(dest, STATE, "owner")) else ()
    others = files.top_level(dest) - {STATE, ledger.SERIES, NAMES_FILE, "lost+found", *begun}
    if foreign := sorted(name for name in others if not is_system_file(name)):
        raise InputError(
            f"{dest} isn't empty, and isn't a bundle: it holds {some(foreign)}",
            "Choose a new or empty folder. --overwrite replaces only a bundle.",
            occupied=True,
        )
    if ledger.resolve(dest) != dest:
        raise InputError(
            f"{dest} is a name, which points to {ledger.resolve(dest)}",
            "Convert to a DEST beside it, and move the name with --promote.",
            occupied=True,
        )
    if begun:
        folder.owned(dest, None).require_nothing_foreign()
    require_writable(dest)
    return None


def _manifest(dest: str) -> Manifest | None:
    """None if it is damaged or absent. Another tool's is refused."""
    with suppress(IntegrityError):
        return Bundle.open(dest).manifest if is_bundle(dest) else None
    return None


@contextmanager
def claim(dest: str, plan: Plan, outdated: bool = False) -> Iterator[Workspace]:
    """Lock DEST, and clear from it whatever an earlier job left that this one can't use.

    A bundle that was found to be `outdated` is replaced without --overwrite.
    """
    existing_bundle(dest)
    with no_empty_folders(dest), ExitStack() as afterwards, _locked(dest) as confirm_lock:
        _finish_swap(dest)
        replacing = is_bundle(dest)
        resumed = bool(files.list_files(files.join(dest, STATE, "receipts")))
        root = files.join(dest, NEXT) if replacing else dest
        workspace = Workspace(dest, root, uuid.uuid4().hex, plan.weight_bytes)
        try:
            if replacing and not (plan.job.options.overwrite or outdated):
                raise InputError(
                    f"another job has just published {dest}", "Run this again.", busy=True
                )
            files.write_bytes(workspace.state("owner"), workspace.token.encode())
            forget_failure(dest)
            needed = plan.projection.disk_bytes - _clear_abandoned(workspace, plan.shards)
            needed -= Owned.private(files.join(dest, CODES)).clear(keep=_code_files(plan))
            require_disk(dest, "the bundle", needed, ", or store smaller weights with --dtype")
            yield workspace
            confirm_lock()
        except (InputError, ValidationError, DoesNotFitError) as error:
            if isinstance(error, ValidationError):
                record_failure(plan.job.source, plan.job.options, dest, str(error))
            finished = resumed or files.list_files(workspace.state("receipts"))
            kept = finished if isinstance(error, DoesNotFitError) else resumed
            # Running it again would end the same way, so nothing half-made is left.
            if isinstance(error, ValidationError) or not kept:
                if files.stat(workspace.state("owner")):
                    with suppress(DoesNotFitError):  # This stops the workers.
                        files.write_bytes(workspace.state("owner"), b"")
                    folder.owned(root, None).clear()
                    _remove_signature(root)
                _leave(dest, afterwards)
            raise
        _leave(dest, afterwards)


def _code_files(plan: Plan) -> set[str]:
    own = plan.quantising
    return {own.file(name).version for name in own.packings} if own else set()


def _locked(dest: str) -> AbstractContextManager[Callable[[], None]]:
    return lease.exclusive(files.join(dest, STATE, "lock"), dest)


def _leave(dest: str, afterwards: ExitStack) -> None:
    """The lock's file goes last, as the lock is released."""
    afterwards.callback(remove_if_empty, files.join(dest, STATE))
    _state(dest).clear(keep={"lock"})


def _clear_abandoned(workspace: Workspace, shards: Sequence[Shard]) -> int:
    keep, receipts = set[str](), set[str]()
    present = files.list_files(workspace.state("receipts"))
    for shard in shards:
        if (name := digests.digest_of(shard)) in present and (written := workspace.receipt(shard)):
            keep.update(written.files)
            receipts.add(name)
    Owned.private(workspace.state("receipts")).clear(keep=receipts)
    _state(workspace.dest).tidy()
    return folder.owned(workspace.root, None).clear(keep)


def commit(workspace: Workspace, manifest: bytes, signed: bytes | None = None) -> None:
    """Write the manifest, which makes it a bundle."""
    workspace.confirm()
    _remove_signature(workspace.root)  # A job that was killed may have left one.
    if signed:
        _put_signature(workspace.dest, workspace.root, signed)
    # A worker that died during this run left its unfinished file.
    folder.owned(workspace.root, None).tidy()
    # Written aside first: a writer killed in DEST itself would leave a stray file there.
    files.write_bytes(workspace.state(MANIFEST), manifest)
    _move_manifest(workspace.state(), workspace.root)
    _finish_swap(workspace.dest)


def _move_manifest(staged: str, root: str) -> None:
    """In one step. An object store's copy may be an empty object until it ends."""
    source, dest = files.join(staged, MANIFEST), files.join(root, MANIFEST)
    if files.is_remote(root):
        files.write_bytes(dest, files.read_bytes(source))
        Owned.private(staged).remove(MANIFEST)
    else:
        files.move(source, dest)


def recover(dest: str) -> None:
    """Finish the work of a job that was killed after its new bundle was complete."""
    state = files.join(dest, STATE)
    left = files.list_files(state)
    replaced = f"next/{MANIFEST}" in left
    if not replaced:
        if not left or not is_bundle(dest) or any(path.startswith("next/") for path in left):
            return
        try:
            require_writable(dest)
        except StorageError:
            return  # The bundle is whole, and what is left beside it does no harm.
    with ExitStack() as afterwards, _locked(dest):
        _finish_swap(dest)
        _leave(dest, afterwards)


def _finish_swap(dest: str) -> None:
    """Move a complete new bundle over the old. If this is cut short, `recover` ends it.

    The old manifest stays until the new one takes its place. So a reader always finds one, and
    checks against it whatever it reads.
    """
    staged = files.join(dest, NEXT)
    if not is_bundle(staged):
        return
    new = Bundle.open(staged).manifest.files
    folder.owned(dest, _manifest(dest)).clear(keep=new)
    for path in sorted(new.keys() & files.list_files(staged).keys()):
        files.move(files.join(staged, path), files.join(dest, path))
    if signed := files.fetch(files.join(staged, SIGNATURE)):  # Copied, so a rerun finds it too.
        _put_signature(dest, dest, signed)
    else:
        _remove_signature(dest)
    _move_manifest(staged, dest)


def _put_signature(dest: str, root: str, signed: bytes) -> None:
    files.write_bytes(aside := files.join(dest, STATE, SIGNATURE), signed)
    files.move(aside, files.join(root, SIGNATURE))


def _remove_signature(root: str) -> None:
    if is_ours(root):
        Owned.listed(root, [SIGNATURE]).remove(SIGNATURE)


def delete_bundle(dest: str, digest: str) -> None:
    """If its manifest still has this digest. That goes last, as it shows which files are ours."""
    with ExitStack() as afterwards, _locked(dest):
        if seal_of(files.fetch(files.join(dest, MANIFEST)) or b"") == digest:
            folder.owned(dest, folder.read_manifest(dest)).clear()
            _remove_signature(dest)
            _state(dest).clear(keep={"lock"})
            Owned.listed(dest, [MANIFEST]).remove(MANIFEST)
        afterwards.callback(remove_if_empty, files.join(dest, STATE))
    remove_if_empty(dest)  # The user's own files stay, and so does their folder.
