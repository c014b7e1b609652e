"""Moving a name: by a job whose bundle passed its baseline, or by hand."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hloflow.spec.errors import HloflowError, InputError, did_you_mean
from hloflow.spec.options import Options
from hloflow.spec.series import NAME, NAME_RULE, Hold, Ledger, Name, Pointer, Promotion
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.folder import is_swapping
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.operations.series.baseline import MeasureQuality, find_baseline, refusal
from hloflow.tasks.operations.series.listing import Entry, entries_in, entry_at, in_order
from hloflow.tasks.steps.publish.freshness import require_intact

_REMEMBERED_MOVES = 10

Promotions = tuple[Promotion, ...]


def require_free(dest: str, name: str) -> None:
    """A name has the path that a bundle's folder would have, so nothing else may be there."""
    folder, own = ledger.split(dest)
    url = files.join(folder, name)
    if not NAME.fullmatch(name):
        raise InputError(f"{name!r} can't be a name: {NAME_RULE}", "Give a word, such as prod.")
    if folder == dest:
        raise InputError(f"{dest} is a whole bucket, so it has no folder to keep a name in")
    if name == own or os.path.lexists(url) or files.stat(url) or files.list_files(url):
        raise InputError(
            f"{name} can't be a name here, since {url} is a file or folder",
            "Choose another name, or move that out of the way.",
        )


def require_promotable(dest: str, options: Options) -> None:
    """Before a job's work is done."""
    for name in options.promote:
        require_free(dest, name)
    if options.baseline:
        find_baseline(dest, options, ledger.read(ledger.split(dest)[0]))


def _awaits(known: Ledger, name: str, to: Pointer) -> bool:
    """Whether a job has still to decide on this bundle, for this name."""
    was = known.names.get(name)
    passed = was and (was.now.bundle == to.bundle or to.is_older_than(was.now))
    return not passed and not known.hold_on(name, to)


def _is_stalled(known: Ledger, name: str, entry: Entry) -> bool:
    """Whether the name stays on a higher step, though this bundle is newer work."""
    to, was = entry.pointer, known.names.get(name)
    if not was or not to.is_older_than(was.now) or known.hold_on(name, to):
        return False
    if any((move.bundle, move.weights) == (to.bundle, to.weights) for move in was.moves):
        return False
    named = entry_at(files.join(ledger.split(entry.dest)[0], was.now.bundle))
    return bool(named and entry.is_newer_work_than(named))


def is_due(dest: str, options: Options) -> bool:
    """It may be so for a bundle that is up to date, as when its job was killed just too soon."""
    if not options.promote or not (entry := entry_at(dest)):
        return False
    known = ledger.read(ledger.split(dest)[0])
    waiting = (
        _awaits(known, name, entry.pointer)
        or _is_stalled(known, name, entry)
        or (name in known.names_of(entry.name) and not entry.is_at(known.names[name].now))
        for name in options.promote
    )
    return not known.has_pruned(entry.name, entry.digest) and any(waiting)


def _held(known: Ledger, name: str, bundles: Iterable[Pointer], reason: str) -> Ledger:
    """The ledger with the bundle held. A reason that is already recorded is kept."""
    new = (each for each in bundles if not known.hold_on(name, each))
    holds = {each.bundle: Hold(weights=each.weights, reason=reason) for each in new}
    return known.replace(held=known.held | {name: known.held.get(name, {}) | holds})


def _moved(known: Ledger, name: str, moves: Sequence[Pointer], seen: Ledger) -> Ledger:
    """`seen` is the ledger as readers have it."""
    before = seen.names[name].now.bundle if name in seen.names else None
    moved = Name(moves=tuple(moves[-_REMEMBERED_MOVES:]), before=before)
    holds = {b: hold for b, hold in known.held.get(name, {}).items() if b != moved.now.bundle}
    return known.replace(names=known.names | {name: moved}, held=known.held | {name: holds})


def _after(known: Ledger, name: str, to: Pointer) -> tuple[Pointer, ...]:
    return (*known.names[name].moves, to) if name in known.names else (to,)


def _result(dest: str, name: str, known: Ledger, to: Pointer, **fields: object) -> Promotion:
    folder, was = ledger.split(dest)[0], known.names.get(name)
    previous = files.join(folder, was.now.bundle) if was else None
    given = {"name": name, "bundle": files.join(folder, to.bundle), "previous": previous}
    return Promotion.model_validate({**given, "step": to.step, **fields})


def _why_older(to: Pointer, now: Pointer) -> str:
    if to.step is None or now.step is None or to.step == now.step:
        return f"it points to {now.bundle}, which is newer"
    return f"it points to step {now.step}, and this is step {to.step}"


def _decide(
    known: Ledger, seen: Ledger, entry: Entry, options: Options, measure: MeasureQuality
) -> tuple[Ledger, Promotions]:
    if known.has_pruned(entry.name, entry.digest):
        return known, ()
    to, changed, results = _passed(entry).pointer, known, []
    due = [name for name in options.promote if _awaits(known, name, to)]
    refused = refusal(entry.dest, options, known, measure) if due else None
    said: dict[str, object]
    for name in options.promote:
        if name in due and refused:
            changed = _held(changed, name, [to], refused)
            said = {"status": "refused", "reason": refused}
        elif name in due:
            require_free(entry.dest, name)
            changed = _moved(changed, name, _after(known, name, to), seen)
            said = {"status": "promoted"}
        elif hold := known.hold_on(name, to):
            said = {"status": "held", "reason": hold.reason}
        elif (now := known.names[name].now).bundle == to.bundle:
            Bundle.named(files.join(ledger.split(entry.dest)[0], name), now)
            said = {"status": "unchanged"}
        elif _is_stalled(known, name, entry):
            reason = (
                f"{_why_older(to, now)}. If the run has restarted, give it a folder of its own, "
                f"or run: hloflow promote {entry.dest} {name} --allow-older"
            )
            said = {"status": "older", "reason": reason, "stalled": True}
        else:
            said = {"status": "older", "reason": _why_older(to, now)}
        results.append(_result(entry.dest, name, known, to, **said))
    return changed, tuple(results)


def promote_jobs(
    jobs: Mapping[str, Options], measure: MeasureQuality
) -> dict[str, Promotions | HloflowError]:
    """Decide on the bundles at these dests, oldest first, each against the baseline before it.

    A folder's names move in one step, so readers see none of the bundles in between.
    """
    folders, decided = defaultdict(list), dict[str, Promotions | HloflowError]()
    found = in_order(filter(None, (entry_at(dest) for dest in jobs if jobs[dest].promote)))
    for entry in sorted(found, key=lambda entry: entry.step or 0):
        folders[ledger.split(entry.dest)[0]].append(entry)

    def change(entries: Sequence[Entry], seen: Ledger) -> tuple[Ledger, None]:
        known = seen
        for entry in entries:
            try:
                known, decided[entry.dest] = _decide(known, seen, entry, jobs[entry.dest], measure)
            except HloflowError as error:
                decided[entry.dest] = error
        return known, None

    for folder, entries in folders.items():
        try:
            ledger.require_nothing_lost(folder)  # With no baseline, any bundle would pass.
            ledger.update(folder, functools.partial(change, entries))
        except HloflowError as error:
            decided |= {entry.dest: error for entry in entries}
    return decided


def promote_job(dest: str, options: Options, measure: MeasureQuality) -> Promotions:
    if isinstance(decided := promote_jobs({dest: options}, measure).get(dest, ()), HloflowError):
        raise decided
    return decided


def _passed(entry: Entry | None) -> Entry:
    if entry is None or entry.verdict != "passed":
        cause = entry.error if entry and entry.error else "it was published without validation"
        raise InputError(
            f"{entry.dest if entry else 'the bundle'} can't be promoted: {cause}",
            "Convert its source again, with --overwrite and without --no-validate.",
        )
    return entry


def _ready(url: str) -> Entry:
    bundle = Bundle.open(url)
    entry = _passed(entry_at(bundle.root))
    if is_swapping(bundle.root):
        raise InputError(f"{bundle.root} is being replaced", "Let its job end, or run that again.")
    require_intact(bundle, quick=True)
    return entry


def _gone_back(known: Ledger, name: str, entry: Entry) -> Ledger:
    """Moving a name back holds the newer bundles, so that the next job doesn't undo the move."""
    there = entries_in(ledger.split(entry.dest)[0], deep=False)
    newer = (e.pointer for e in there if e.is_bundle and entry.pointer.is_older_than(e.pointer))
    return _held(known, name, newer, f"the name was moved back to {entry.name} by hand")


def _require_kept(entry: Entry, known: Ledger) -> None:
    if known.has_pruned(entry.name, entry.digest):
        raise InputError(f"{entry.dest} has been pruned", "Convert its source again.")


def _behind_link(url: str) -> str:
    """A name records a link's bundle, so that changing the link doesn't move the name."""
    if files.is_remote(url) or not os.path.islink(url):
        return url
    folder, (real_folder, real) = ledger.split(url)[0], ledger.split(os.path.realpath(url))
    if real_folder != os.path.realpath(folder):
        raise InputError(
            f"{url} is a link to another folder, and a name points only to a bundle beside it",
            f"Promote {files.join(real_folder, real)} in its own folder, or copy it here.",
        )
    return files.join(folder, real)


def promote(url: str, name: str, allow_older: bool = False) -> Promotion:
    """Move a name by hand, which ignores any baseline."""
    entry = _ready(_behind_link(files.absolute(url)))
    require_free(entry.dest, name)
    dest, to = entry.dest, entry.pointer

    def change(known: Ledger) -> tuple[Ledger, Promotion]:
        _require_kept(entry, known)
        was, changed = known.names.get(name), known
        if was and entry.is_at(was.now):
            return known, _result(dest, name, known, to, status="unchanged")
        if was and was.now.bundle != to.bundle and to.is_older_than(was.now):
            if not allow_older:
                why = _why_older(to, was.now)
                return known, _result(dest, name, known, to, status="older", reason=why)
            changed = _gone_back(known, name, entry)
        changed = _moved(changed, name, _after(known, name, to), known)
        return changed, _result(dest, name, known, to, status="promoted")

    return ledger.update(ledger.split(dest)[0], change)


def _existing(url: str, known: Ledger) -> Name:
    folder, name = ledger.split(url)
    if name not in known.names:
        raise InputError(
            f"{folder} has no name {name}",
            did_you_mean(name, known.names) or "Give the name's path, such as bundles/run-7/prod.",
        )
    return known.names[name]


def undo(url: str) -> Promotion:
    """Take a name back to where it was before its last move."""
    folder, name = ledger.split(url)
    otherwise = "Promote the bundle that you want, with --allow-older."

    def change(known: Ledger) -> tuple[Ledger, Promotion]:
        *moves, left = _existing(url, known).moves
        if not moves:
            raise InputError(f"{url} has no earlier move to go back to", otherwise)
        _require_kept(entry := _ready(files.join(folder, moves[-1].bundle)), known)
        if entry.weights_digest != moves[-1].weights:
            raise InputError(f"{entry.dest} was replaced after {name} pointed to it", otherwise)
        changed = _gone_back(_held(known, name, [left], "its promotion was undone"), name, entry)
        done = _result(url, name, known, moves[-1], status="promoted")
        return _moved(changed, name, moves, known), done

    return ledger.update(folder, change)


def remove(url: str) -> str:
    """Delete a name, and give the bundle that it pointed to, which stays."""
    folder, name = ledger.split(url)
    lost = name not in ledger.read(folder).names
    if (listed := ledger.unlist_name(folder, name)) and lost:
        return files.join(folder, listed)

    def change(known: Ledger) -> tuple[Ledger, str]:
        was, rest = _existing(url, known), {n: e for n, e in known.names.items() if n != name}
        return known.replace(names=rest), files.join(folder, was.now.bundle)

    return ledger.update(folder, change)
