"""Deleting the older bundles of a series.

A bundle is first marked as pruned in the ledger, in the step that checks that no name needs it. Its
files go next and its manifest last, so the next pruning ends what a killed one began.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime

from hloflow.spec.errors import HloflowError, first_line
from hloflow.spec.manifest import MANIFEST, seal_of
from hloflow.spec.series import NAMES_FILE, Ledger, Pruned
from hloflow.spec.signature import Record
from hloflow.storage.bundle import ledger
from hloflow.storage.fs import files
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations.series.listing import Entry, in_order
from hloflow.tasks.steps.dest.attempts import forget_failure
from hloflow.tasks.steps.dest.workspace import delete_bundle


class Fate(Record):
    dest: str
    verdict: str
    step: int | None
    bytes: int
    reason: str = ""
    """Why it is kept, or couldn't be deleted."""


class Pruning(Record):
    removed: tuple[Fate, ...] = ()
    kept: tuple[Fate, ...] = ()
    failed: tuple[Fate, ...] = ()


def _fate(entry: Entry, reason: str = "") -> Fate:
    known = {"verdict": entry.verdict, "step": entry.step, "bytes": entry.bytes}
    return Fate.model_validate({"dest": entry.dest, "reason": reason, **known})


def reasons_to_keep(entries: Sequence[Entry], known: Ledger, keep: int) -> list[str]:
    """For each entry of one folder, why it stays; "" for one that may go."""
    groups = defaultdict(list)
    for entry in in_order(entries):
        if entry.verdict in ("passed", "skipped", "failed"):
            # Without steps, `llama-2` and `llama-3` may not be versions of one model.
            model = entry.shapes if entry.step is None else ""
            groups[entry.series, entry.verdict == "failed", model].append(entry)
    last = {
        id(entry): f"it is among the last {keep}" if group[1:] else "it is alone in its series"
        for group in groups.values()
        for entry in group[-keep:]
    }
    for *earlier, top in groups.values():
        # A run that restarts counts from a low step again.
        newer = (entry for entry in earlier if entry.is_newer_work_than(top))
        for entry in sorted(newer, key=lambda entry: entry.recency)[-keep:]:
            last.setdefault(id(entry), f"it is newer work than {top.name}")

    def reason(entry: Entry) -> str:
        if entry.verdict != "failed":
            if names := known.names_of(entry.name):
                return f"{' and '.join(names)} point{'s' * (len(names) == 1)} to it"
            for name, each in known.names.items():
                # Its readers may not be done with it, and the move may be undone.
                if entry.name in (each.before, *(move.bundle for move in each.moves[-2:-1])):
                    return f"{name} pointed to it before"
            if not entry.is_bundle:
                return f"it is {entry.verdict}, so its files can't be shown to be ours"
        return last.get(id(entry), "")

    return list(map(reason, entries))


def _linked(folder: str) -> set[str]:
    """A link beside the bundles is a name that the user made."""
    names = () if files.is_remote(folder) else files.top_level(folder)
    links = filter(os.path.islink, (os.path.join(folder, name) for name in names))
    return set(map(os.path.realpath, links))


def prune(
    entries: Iterable[Entry],
    keep: int,
    *,
    dry_run: bool = False,
    spared: Mapping[str, str] | None = None,
) -> Pruning:
    folders = defaultdict(list)
    for entry in entries:
        folders[ledger.split(entry.dest)[0]].append(entry)
    fates: dict[str, list[Fate]] = {"removed": [], "kept": [], "failed": []}
    for folder in folders:
        ledger.require_nothing_lost(folder)
    for folder, own in folders.items():
        reasons = _mark(folder, own, keep, dry_run, spared or {})
        with progress.aside("prune", total=reasons.count(""), unit="bundles") as advance:
            for entry, reason in zip(own, reasons, strict=True):
                try:
                    if not reason and not dry_run:
                        _delete(entry)
                        advance(1)
                    fates["kept" if reason else "removed"].append(_fate(entry, reason))
                except HloflowError as error:
                    fate = "kept" if error.details.get("busy") else "failed"
                    fates[fate].append(_fate(entry, first_line(error)))
    return Pruning.model_validate(fates)


def _mark(
    folder: str, entries: Sequence[Entry], keep: int, dry_run: bool, spared: Mapping[str, str]
) -> list[str]:
    linked, now = _linked(folder), datetime.now(UTC)
    listed = {bundle: name for name, bundle in ledger.listed_names(folder).items()}

    def change(known: Ledger) -> tuple[Ledger, list[str]]:
        reasons, pruned = reasons_to_keep(entries, known, keep), dict(known.pruned)
        for index, entry in enumerate(entries):
            if not reasons[index] and os.path.realpath(entry.dest) in linked:
                reasons[index] = "a link points to it"
            elif not reasons[index] and entry.is_bundle and entry.name in listed:
                reasons[index] = f"{NAMES_FILE} says that {listed[entry.name]} points to it"
            elif not reasons[index] and entry.dest in spared:
                reasons[index] = spared[entry.dest]
            elif not reasons[index] and entry.digest and entry.verdict != "unfinished":
                pruned[entry.name] = Pruned(
                    manifest=entry.digest, source=entry.source or "", at=now
                )
        gone = {name for name, mark in pruned.items() if mark != known.pruned.get(name)}
        held = {
            name: {bundle: hold for bundle, hold in holds.items() if bundle not in gone}
            for name, holds in known.held.items()
        }
        return known if dry_run else known.replace(held=held, pruned=pruned), reasons

    return ledger.update(folder, change)


def _delete(entry: Entry) -> None:
    if entry.digest:
        delete_bundle(entry.dest, entry.digest)
    else:
        forget_failure(entry.dest)


def finish_pruning(dest: str) -> None:
    """A bundle that a killed job had begun to delete is neither up to date nor in the way."""
    mark = ledger.beside(dest).pruned.get(ledger.split(dest)[1])
    if mark and seal_of(files.fetch(files.join(dest, MANIFEST)) or b"") == mark.manifest:
        delete_bundle(dest, mark.manifest)


def was_pruned(dest: str, source: str, modified: Callable[[], float]) -> bool:
    """Whether this source's bundle was, and the source is no newer than that."""
    mark = ledger.beside(dest).pruned.get(ledger.split(dest)[1])
    return bool(mark and mark.source == source and modified() <= mark.at.timestamp())
