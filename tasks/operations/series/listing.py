"""The bundles below a folder, from one request each: their manifests are the record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

from pydantic import Field

from hloflow.spec import digests
from hloflow.spec.errors import StorageError, TransientStorageError
from hloflow.spec.manifest import MANIFEST, Quality, RunRecord, reads_as_ours, seal_of
from hloflow.spec.migration import run_from_reports
from hloflow.spec.series import Attempt, Ledger, Pointer, series_of, step_in
from hloflow.spec.signature import Record
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.folder import STATE, has_programs
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import REQUESTS_AT_ONCE
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.publish.publisher import REPORT

Verdict = Literal["passed", "skipped", "failed", "damaged", "unfinished"]
VERDICTS = get_args(Verdict)

_LONG_AGO = datetime.fromtimestamp(0, UTC)


class Entry(Record):
    """A bundle, or an attempt at one."""

    dest: str
    verdict: Verdict
    """`skipped` is a bundle that was published without validation."""
    source: str | None = None
    step: int | None = None
    finished: datetime | None = None
    seconds: float | None = None
    saved: datetime | None = Field(default=None, exclude=True)
    bytes: int = 0
    targets: dict[str, str] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    names: tuple[str, ...] = ()
    held: dict[str, str] = Field(default_factory=dict)
    """By name, why no job moves it here."""
    worst_share: float | None = None
    quality: Quality | None = None
    error: str | None = None
    report: str | None = None
    digest: str | None = None
    """The manifest's own."""
    weights_digest: str | None = None
    shapes: str = Field(default="", exclude=True)
    """A digest of its weights' names and shapes."""

    @property
    def name(self) -> str:
        return ledger.split(self.dest)[1]

    @property
    def series(self) -> str:
        """Its path, with `*` for what counts up."""
        return files.join(ledger.split(self.dest)[0], series_of(self.name, self.step)[0])

    @property
    def is_bundle(self) -> bool:
        return self.digest is not None

    @property
    def note(self) -> str:
        held = (f"not for {name}, since {reason}" for name, reason in self.held.items())
        return "; ".join([*(self.error or "").splitlines()[:1], *held])

    def is_at(self, pointer: Pointer) -> bool:
        """Whether it is the bundle that was promoted, and not another at the same path."""
        same = (self.name, self.weights_digest) == (pointer.bundle, pointer.weights)
        return same and self.verdict == "passed"

    @property
    def recency(self) -> tuple[datetime, datetime]:
        return self.saved or self.finished or _LONG_AGO, self.finished or _LONG_AGO

    def is_newer_work_than(self, other: Entry) -> bool:
        """Whatever their steps. Of conversions that overlap, either may be published first."""
        if self.saved and other.saved and self.saved > other.saved:
            return True
        began = self.finished and self.finished - timedelta(seconds=self.seconds or 0)
        return bool(began and other.finished and began > other.finished)

    @property
    def pointer(self) -> Pointer:
        when, weights = self.finished or _LONG_AGO, self.weights_digest or ""
        return Pointer(bundle=self.name, weights=weights, step=self.step, finished=when)


class _Sized(Record):
    size: int


class _Checked(Record):
    checksum: str
    shape: tuple[int, ...]


class _Verdict(Record):
    status: Literal["passed", "skipped"]
    targets: dict[str, str]


class _Head(Record):
    """What a list shows of a manifest."""

    validation: _Verdict
    weights: dict[str, _Checked]
    files: dict[str, _Sized]
    quality: Quality | None = None
    run: RunRecord | None = None


def _without_functions(manifest: bytes) -> bytes:
    """They are most of it. In a sealed manifest only a top-level key is indented by one space."""
    start = manifest.find(b'\n "functions": ')
    return manifest[:start] + manifest[manifest.find(b'\n "', start + 1) :]


def entry_at(dest: str, *, thorough: bool = False) -> Entry | None:
    """None where there is no manifest of ours. `thorough` may cost an older bundle a request."""
    if (data := files.fetch(files.join(dest, MANIFEST))) is None:
        return None
    with suppress(ValueError, TypeError):
        if digest := seal_of(data):
            head = _Head.model_validate_json(_without_functions(data))
            run = head.run or run_from_reports(
                dest, lambda path: files.fetch(files.join(dest, path)), thorough
            )
            checksums = {name: weight.checksum for name, weight in head.weights.items()}
            return Entry(
                dest=dest,
                verdict=head.validation.status,
                bytes=len(data) + sum(file.size for file in head.files.values()),
                targets=head.validation.targets,
                quality=head.quality,
                report=files.join(dest, REPORT),
                digest=digest,
                weights_digest=digests.digest_of(checksums),
                shapes=digests.digest_of({name: w.shape for name, w in head.weights.items()}),
                **dict(run),
            )
    if not reads_as_ours(data) and not has_programs(dest):
        return None
    cause = "its manifest or its record of the run is damaged"
    return Entry(dest=dest, verdict="damaged", step=step_in(ledger.split(dest)[1]), error=cause)


def entries_in(root: str, *, deep: bool = True, thorough: bool = False) -> list[Entry]:
    """By series, and oldest first. Hidden folders and links aren't followed."""
    found, folders = list[Entry](), list[str]()

    def visit(url: str) -> list[str]:
        try:
            if entry := entry_at(url, thorough=thorough):
                found.append(entry)
            elif deep or url == root:
                inside = files.list_folders(url)
                if STATE in inside and files.stat(files.join(url, STATE, "owner")):
                    step = step_in(ledger.split(url)[1])
                    found.append(Entry(dest=url, verdict="unfinished", step=step))
                    return []
                folders.extend([url] if ledger.SERIES in inside else [])
                return [files.join(url, name) for name in inside if not name.startswith(".")]
        except StorageError as error:  # Somebody's private folder mustn't hide the rest.
            if url == root or files.is_remote(url) or isinstance(error, TransientStorageError):
                raise
        finally:
            advance(1)
        return []

    level, at_once = [root], REQUESTS_AT_ONCE if files.is_remote(root) else 1
    with progress.aside("list", root) as advance, ThreadPoolExecutor(at_once) as pool:
        while level:
            level = [url for below in pool.map(visit, level) for url in below]
    ledgers = {folder: ledger.read(folder) for folder in folders}
    if found and found[0].dest == root:
        ledgers[ledger.split(root)[0]] = ledger.beside(root)
    named = (_named(each, ledgers.get(ledger.split(each.dest)[0])) for each in found)
    attempts = (each for folder in folders for each in attempts_in(folder))
    return in_order([*named, *attempts])


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for series in by_series(entries).values() for entry in series]


def by_series(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Each is oldest first. Steps decide only where all of a series have one."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.series].append(entry)
    for series in groups.values():
        series.sort(key=lambda e: (series_of(e.name, e.step), e.finished or _LONG_AGO, e.dest))
        if all(entry.step is not None for entry in series):
            series.sort(key=lambda entry: entry.step or 0)
    return dict(sorted(groups.items()))


def _named(entry: Entry, known: Ledger | None) -> Entry:
    if not known:
        return entry
    if known.has_pruned(entry.name, entry.digest):
        return entry.replace(verdict="unfinished", error="it is half deleted: prune again")
    holds = ((name, known.hold_on(name, entry.pointer)) for name in known.held)
    held = {name: hold.reason for name, hold in holds if hold}
    names = known.names_of(entry.name)
    if entry.is_bundle and (astray := [n for n in names if not entry.is_at(known.names[n].now)]):
        error = f"it has taken the place of the bundle that {' and '.join(astray)} pointed to"
        entry, names = entry.replace(error=error), [n for n in names if n not in astray]
    return entry.replace(names=tuple(names), held=held)


def attempts_in(folder: str) -> Iterator[Entry]:
    kept = files.list_files(files.join(folder, ledger.SERIES, "failed"))
    for path, file in kept.items():
        name, _, rest = path.partition("/")
        is_record = not rest and name.endswith(".json")
        if is_record and (attempt := Attempt.if_whole(files.fetch(file.url))):
            name = name.removesuffix(".json")
            report = kept.get(f"{name}/report.html")
            yield Entry(
                dest=files.join(folder, name),
                verdict="failed",
                bytes=sum(f.size for p, f in kept.items() if p.startswith(f"{name}/")),
                report=report.url if report else None,
                **dict(attempt),
            )
