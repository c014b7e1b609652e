"""Writing the folder and checking it, with each step wherever the caller runs it."""

from __future__ import annotations

import contextvars
import importlib.util
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from hloflow.spec.errors import missing_extra
from hloflow.spec.export import ExportOptions, ExportSummary
from hloflow.spec.manifest import FileRecord
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.base.process.memory import uncollected
from hloflow.tasks.operations.export.function import ExportedFunction
from hloflow.tasks.operations.export.huggingface.folder import Folder, Shard, lay_out, write_shard
from hloflow.tasks.steps.dest.guards import require_disk

_THREADS = 4


class Runner(Protocol):
    """Runs the three steps. A flow gives one that sends them to its workers."""

    def lay_out(self, bundle: Bundle, options: ExportOptions) -> Folder: ...

    def write(self, root: str, shards: Sequence[Shard]) -> list[FileRecord]: ...

    def check(
        self, bundle: Bundle, root: str, folder: Folder, options: ExportOptions
    ) -> tuple[str, float]: ...


def check_in_child(
    bundle: Bundle, root: str, folder: Folder, options: ExportOptions
) -> tuple[str, float]:
    """Have transformers read the folder, and compare what it gives with the bundle."""
    packed = any(key.endswith("_scale") for shard in folder.shards for key in shard.tensors)
    if packed and not importlib.util.find_spec("compressed_tensors"):
        raise missing_extra("torch", "Checking an export of packed weights")
    return child.call(_check, bundle, root, folder, options, doing="checking the export")


def _check(bundle: Bundle, root: str, folder: Folder, options: ExportOptions) -> tuple[str, float]:
    with uncollected():
        from hloflow.tasks.operations.export.huggingface.check import check_folder
    return check_folder(bundle, root, folder, options)


class InThisProcess:
    lay_out, check = staticmethod(lay_out), staticmethod(check_in_child)

    def write(self, root: str, shards: Sequence[Shard]) -> list[FileRecord]:
        pool = ThreadPoolExecutor(_THREADS)
        try:
            runs = [
                pool.submit(contextvars.copy_context().run, write_shard, root, s) for s in shards
            ]
            return [run.result() for run in runs]
        finally:
            pool.shutdown(cancel_futures=True)


def build(
    subject: ExportedFunction, root: str, made: ExportSummary, runner: Runner
) -> tuple[ExportSummary, dict[str, FileRecord]]:
    bundle, options = subject.bundle, subject.options
    progress.report("export", doing="reading the config")
    folder = runner.lay_out(bundle, options)
    size = sum(shard.nbytes for shard in folder.shards)
    require_disk(os.path.dirname(root), "the export", size)
    progress.report("export", total=size, unit="bytes", doing="writing")
    written = zip(folder.shards, runner.write(root, folder.shards), strict=True)
    records = {shard.path: record for shard, record in written} | write_recorded(root, folder.small)
    progress.report("export", finished=True)
    made = made.replace(notes=folder.notes, checked="nothing, as --no-validate asks")
    if not options.no_validate:
        progress.report("check")
        checked, worst = runner.check(bundle, root, folder, options)
        made = made.replace(validation="passed", checked=checked, worst_share=worst)
    return made, records
