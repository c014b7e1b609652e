"""Compile: one program for one target, unless the cache or the source bundle has it."""

from __future__ import annotations

from dataclasses import dataclass

from hloflow.spec.manifest import Executable, FileRecord
from hloflow.storage.store import write_recorded
from hloflow.tasks import progress
from hloflow.tasks.compiler import CompileJob, build
from hloflow.tasks.job import Job
from hloflow.tasks.workspace import Workspace


@dataclass(frozen=True)
class Compiled:
    executable: Executable
    file: FileRecord
    fresh: bool
    """Built in this run, and not reused."""


def compile_program(work: CompileJob, job: Job, workspace: Workspace) -> Compiled:
    progress.report(progress.Progress("compile"))
    path = f"executables/{work.target.folder}/{work.key}"
    if work.prebuilt and not work.target.mismatch(work.prebuilt.executable.build):
        executable, fresh = work.prebuilt.executable, False
        raw = work.prebuilt.bundle.read(executable.path)
    else:
        raw, memory, fresh = build(work, job)
        fresh = fresh or work.compiled
        executable = Executable(
            target=work.target.name,
            program=work.key,
            path=path,
            build=work.target.build(),
            memory=memory,
        )
    workspace.confirm()
    record = write_recorded(workspace.root, {executable.path: raw})[executable.path]
    progress.report(progress.Progress("compile", 1))
    return Compiled(executable, record, fresh)
