"""The jobs that a file asks for: one for each match of each source."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hloflow.runtime.targets.target import description_file, find_targets
from hloflow.spec import credentials
from hloflow.spec.errors import HloflowError, InputError, TransientStorageError
from hloflow.spec.job_file import (
    FILE_KEYS,
    PLACEHOLDER,
    ExportTable,
    JobFile,
    JobTable,
    parse_job_file,
)
from hloflow.spec.options import Options
from hloflow.spec.series import NAME, step_in
from hloflow.spec.text_files import MOST_TYPED_BYTES
from hloflow.storage.fs import files, globs
from hloflow.tasks.base.job import is_hub_name
from hloflow.tasks.operations.batch.outcomes import Outcome
from hloflow.tasks.operations.export.exporter import require_suffix
from hloflow.tasks.steps.dest.attempts import record_failure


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
    before: str | None = None
    """The glob's match before this one, which shows what a whole checkpoint has."""

    @property
    def dests(self) -> list[str]:
        return [self.dest, *(each.dest for each in self.exports)]

    @property
    def converting(self) -> Options:
        """Its options, less what the batch itself does before and after converting."""
        later = ("promote", "baseline", "max_regression", "keep", "settle")
        return self.options.replace(**{n: Options.model_fields[n].default for n in later})

    def outcome(self, status: Any, detail: str = "", **more: Any) -> Outcome:
        return Outcome(source=self.source, dest=self.dest, status=status, detail=detail, **more)

    def failure(self, error: Exception, seconds: float = 0.0) -> Outcome:
        if not isinstance(error, HloflowError):
            cause = credentials.redact(f"{type(error).__name__}: {error}")
            error = HloflowError("this is a bug in hloflow; please report it", cause)
        known = {"exit_code": error.exit_code, "occupied": bool(error.details.get("occupied"))}
        return self.outcome("failed", str(error), seconds=seconds, **known)

    def failed_attempt(self, error: Exception, seconds: float = 0.0) -> Outcome:
        """The failure is also recorded where `hloflow list` finds it, for unattended runs."""
        outcome = self.failure(error, seconds)
        busy = isinstance(error, HloflowError) and error.details.get("busy")
        if not (outcome.occupied or busy or isinstance(error, TransientStorageError)):
            record_failure(self.source, self.options, self.dest, outcome.detail)
        return outcome


def read_job_file(path: str, overrides: Mapping[str, Any] | None = None) -> JobFile:
    url = files.require(files.absolute(path)).url
    data = files.read_limited(url, MOST_TYPED_BYTES, "a job file")
    job_file = parse_job_file(data, posixpath.basename(url), overrides)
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
        in_order = sorted(found, key=lambda url: (posixpath.dirname(url), _step(url), url))
        before = {later: earlier for earlier, later in itertools.pairwise(in_order)}
        for source in in_order:
            yield replace(_entry(table, source, folder, from_glob=True), before=before.get(source))
    else:
        source, dest = (globs.resolve(path, folder) for path in (table.source, table.dest))
        yield BatchJob(table.where, source, dest, table.options, unmatched=(table.source, folder))


def _step(url: str) -> int:
    return step_in(posixpath.basename(url)) or 0


def _entry(table: JobTable, source: str, folder: str, *, from_glob: bool) -> BatchJob:
    *_, parent, name = source.split("/")
    words = {"name": name, "stem": posixpath.splitext(name)[0], "parent": parent}

    def place(path: str) -> str:
        # Filled in after the start is chosen, so that a match named `~` stays a name.
        start = "" if files.is_remote(path) or path.startswith(("/", "~")) else "./"
        return globs.resolve(start + PLACEHOLDER.sub(lambda word: words[word[1]], path), folder)

    paths = {key: place(path) for key in FILE_KEYS if (path := getattr(table.options, key))}
    if (baseline := table.options.baseline) and not NAME.fullmatch(baseline):
        paths["baseline"] = place(baseline)
    labels = [
        PLACEHOLDER.sub(lambda w: words.get(w[1], w[0]), each) for each in table.options.label
    ]
    options = table.options.replace(**paths, **({"label": labels} if labels else {}))
    if any(map(description_file, options.target)):
        options = options.replace(target=_targets(options, folder))
    exports = tuple(ExportTable(place(each.dest), each.options) for each in table.exports)
    return BatchJob(table.where, source, place(table.dest), options, from_glob, exports=exports)
