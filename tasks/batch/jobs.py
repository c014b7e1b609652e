"""Batch: the jobs that a file asks for, and which of them need any work."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hloflow.runtime.targets.target import description_file, find_targets
from hloflow.spec import credentials
from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.job_file import PLACEHOLDER, ExportTable, JobFile, JobTable, parse_job_file
from hloflow.spec.options import PATH_OPTIONS, Options
from hloflow.storage.fs import files, globs
from hloflow.tasks.batch.outcomes import Outcome
from hloflow.tasks.batch.readiness import unfinished
from hloflow.tasks.export.exporter import is_exported, require_suffix
from hloflow.tasks.job import Job, is_hub_name
from hloflow.tasks.publish.freshness import done_by_fingerprint


@dataclass(frozen=True)
class BatchJob:
    """One conversion, with absolute locations."""

    where: str
    source: str
    dest: str
    options: Options
    from_glob: bool = False
    unmatched: tuple[str, str] | None = None
    """A glob that nothing matches yet, as it was written, and the folder that it starts from."""
    exports: tuple[ExportTable, ...] = ()

    @property
    def dests(self) -> list[str]:
        return [self.dest, *(each.dest for each in self.exports)]

    def outcome(self, status: Any, detail: str = "", **more: Any) -> Outcome:
        return Outcome(source=self.source, dest=self.dest, status=status, detail=detail, **more)

    def failure(self, error: Exception, seconds: float = 0.0) -> Outcome:
        if not isinstance(error, HloflowError):
            cause = credentials.redact(f"{type(error).__name__}: {error}")
            error = HloflowError("this is a bug in hloflow; please report it", cause)
        known = {"exit_code": error.exit_code, "occupied": bool(error.details.get("occupied"))}
        return self.outcome("failed", str(error), seconds=seconds, **known)


def read_job_file(path: str, overrides: Mapping[str, Any] | None = None) -> JobFile:
    url = files.require(files.absolute(path)).url
    job_file = parse_job_file(files.read_bytes(url), posixpath.basename(url), overrides)
    for table in job_file.jobs:
        try:
            find_targets(_targets(table.options, folder_of(url)))
            for each in table.exports:
                require_suffix(each.dest.rstrip("/"), each.options)
        except InputError as error:
            raise InputError(f"{table.where}: {error}") from None
    return job_file


def _targets(options: Options, folder: str) -> list[str]:
    """A GPU's description, like any other path, is relative to the job file."""
    paths = ((name, description_file(name)) for name in options.target)
    return [f"cuda:{globs.resolve(path, folder)}" if path else name for name, path in paths]


def folder_of(path: str) -> str:
    """What a job file's relative paths start from."""
    return posixpath.dirname(files.absolute(path))


def expand(job_file: JobFile, folder: str) -> list[BatchJob]:
    """A job for each match of each source."""
    entries = [entry for table in job_file.jobs for entry in _entries(table, folder)]
    # Bundles may be written beside their sources, where the next run's glob finds them.
    ours = {dest for entry in entries for dest in entry.dests}
    entries = [entry for entry in entries if not (entry.from_glob and entry.source in ours)]
    taken: dict[str, BatchJob] = {}
    for entry in (entry for entry in entries if not entry.unmatched):
        for dest in entry.dests:
            if other := taken.get(dest):
                raise InputError(
                    f"{entry.where}: {other.source} and {entry.source} both have the dest {dest}",
                    "Give each its own: {name} is a match's last path part, {parent} the one "
                    "before.",
                )
            taken[dest] = entry
    return entries


def _entries(table: JobTable, folder: str) -> Iterator[BatchJob]:
    if is_hub_name(table.source, folder):
        yield _entry(table, f"hf://{table.source}", folder, from_glob=False)
    elif not globs.is_glob(table.source, folder):
        yield _entry(table, globs.resolve(table.source, folder), folder, from_glob=False)
    elif found := globs.matches(table.source, folder):
        yield from (_entry(table, source, folder, from_glob=True) for source in found)
    else:
        source, dest = (globs.resolve(path, folder) for path in (table.source, table.dest))
        yield BatchJob(table.where, source, dest, table.options, unmatched=(table.source, folder))


def _entry(table: JobTable, source: str, folder: str, *, from_glob: bool) -> BatchJob:
    *_, parent, name = source.split("/")
    words = {"name": name, "stem": posixpath.splitext(name)[0], "parent": parent}

    def place(path: str) -> str:
        # Filled in after the start is chosen, so that a match named `~` stays a name.
        start = "" if files.is_remote(path) or path.startswith(("/", "~")) else "./"
        return globs.resolve(start + PLACEHOLDER.sub(lambda word: words[word[1]], path), folder)

    paths = {key: place(path) for key in PATH_OPTIONS if (path := getattr(table.options, key))}
    options = table.options.model_copy(update=paths)
    if any(map(description_file, options.target)):
        options = options.model_copy(update={"target": _targets(options, folder)})
    exports = tuple(ExportTable(place(each.dest), each.options) for each in table.exports)
    return BatchJob(table.where, source, place(table.dest), options, from_glob, exports=exports)


def settle(entry: BatchJob) -> Outcome | None:
    """The outcome of a job that needs no cluster: it is up to date, must wait, or is refused."""
    try:
        if entry.unmatched:
            return entry.outcome("waiting", globs.why_unmatched(*entry.unmatched))
        weights = entry.options.checkpoint
        # A folder that is named outright and holds no model is a mistake, and isn't waited for.
        cause = unfinished(entry.source, needs_weights=not weights, needs_config=entry.from_glob)
        if cause := cause or (weights and unfinished(weights, needs_config=False)):
            return entry.outcome("waiting", cause)
        job, dest = Job.prepare(entry.source, entry.options), files.destination(entry.dest)
        done = done_by_fingerprint(job, dest, quick=True)
        if done and all(is_exported(entry.dest, e.dest, e.options) for e in entry.exports):
            return entry.outcome("skipped", "up to date")
    except HloflowError as error:
        return entry.failure(error)
    return None
