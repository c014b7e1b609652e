"""Compile: one program for one target, unless the cache or the source bundle has it."""

from __future__ import annotations

from dataclasses import dataclass

from hloflow.runtime.targets import Target
from hloflow.spec import digests
from hloflow.spec.manifest import Executable, FileRecord, Memory
from hloflow.storage.store import write_recorded
from hloflow.tasks import child, progress
from hloflow.tasks.job import Job
from hloflow.tasks.plan.plan import CompileJob
from hloflow.tasks.workspace import Workspace

_COMPILER_SETTINGS = 2
"""Raise this when `runtime/xla/` changes what it asks of the compiler."""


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


def build(work: CompileJob, job: Job) -> tuple[bytes, Memory, bool]:
    """The executable, the compiler's memory figures, and whether it had to be compiled."""
    work.target.require_compiler()
    key = digests.digest_of(work.key, work.target, work.target.build(), _COMPILER_SETTINGS)
    if entry := job.cache.get("executables", key):
        figures, _, raw = entry.partition(b"\n")
        return raw, _fitting(Memory.model_validate_json(figures), work), False
    raw, memory = child.call(
        _compile,
        work.program,
        work.target,
        work.stage,
        doing=f"compiling {work.stage} for {work.target.name}",
        timeout=job.options.compile_timeout,
    )
    job.cache.put("executables", key, memory.model_dump_json().encode() + b"\n" + raw)
    return raw, _fitting(memory, work), True


def _fitting(memory: Memory, work: CompileJob) -> Memory:
    """The CUDA compiler only warns of a program that its device can't hold."""
    if work.target.memory_bytes and memory.total_bytes > work.target.memory_bytes:
        raise work.target.overfull(f"the stage {work.stage}", memory.total_bytes)
    return memory


def _compile(program: bytes, target: Target, stage: str) -> tuple[bytes, Memory]:
    from hloflow.runtime import xla

    with xla.compile_errors(target, stage):
        return xla.compile_ahead(program, target)
