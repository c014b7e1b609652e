"""`list`, `promote` and `prune`: commands on a folder of bundles."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from hloflow.cli.display import showing_progress
from hloflow.cli.flags import argument, command, flag
from hloflow.cli.output import Output, columns, count, short_path
from hloflow.spec.errors import InputError, StorageError, did_you_mean, some
from hloflow.spec.sizes import format_size

if TYPE_CHECKING:
    from hloflow.tasks.operations.series.listing import Entry

Root = Annotated[str, argument("ROOT", "A folder or URL that holds bundles.")]


def _entries(root: str, thorough: bool = False) -> tuple[str, list[Entry]]:
    from hloflow.storage.bundle import ledger
    from hloflow.storage.bundle.reader import Bundle
    from hloflow.storage.fs import files
    from hloflow.tasks.operations.series.listing import entries_in

    if not root.strip() or files.scheme(root) == "hf":
        raise InputError(f"ROOT can't be {root or 'empty'}", "Name a folder that holds bundles.")
    if ledger.pointer_of(url := files.absolute(root)):
        url = Bundle.open(url).root
    entries = entries_in(url, thorough=thorough)
    if not entries and not (os.path.isdir(url) or files.list_folders(url)):
        cause = "is a file" if files.stat(url) else "doesn't exist"
        raise InputError(f"{url} {cause}", "Name a folder that holds bundles.")
    return url, entries


@command()
def list_(
    root: Root,
    label: Annotated[
        list[str] | None, flag("KEY[=VALUE]", "Only those with this label. Repeatable.")
    ] = None,
    verdict: Annotated[
        list[str] | None,
        flag("WORD", "Only passed, skipped, failed, damaged or unfinished ones. Repeatable."),
    ] = None,
    target: Annotated[str | None, flag("T", "Only those compiled for this target.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Only those with this name.")
    ] = None,
    min_step: Annotated[int | None, flag("N", "Only those from this step on.")] = None,
    max_step: Annotated[int | None, flag("N", "Only those up to this step.")] = None,
    html: Annotated[str | None, flag("FILE", "Also write a page with plots.")] = None,
) -> Output:
    """List the bundles below a folder, and the attempts that failed."""
    from hloflow.storage.fs import files
    from hloflow.tasks.operations.series import html_list
    from hloflow.tasks.operations.series.listing import VERDICTS

    for word in set(verdict or ()) - set(VERDICTS):
        raise InputError(f"there is no verdict {word}", did_you_mean(word, VERDICTS, cutoff=0))

    def wanted(entry: Entry) -> bool:
        labels = {*entry.labels, *(f"{key}={value}" for key, value in entry.labels.items())}
        step = entry.step
        return (
            labels.issuperset(label or ())
            and entry.verdict in (verdict or VERDICTS)
            and (target is None or target in entry.targets)
            and (name is None or name in entry.names)
            and (min_step is None or (step is not None and step >= min_step))
            and (max_step is None or (step is not None and step <= max_step))
        )

    with showing_progress(quiet=True):
        url, found = _entries(root, thorough=bool(html))
    entries = list(filter(wanted, found))
    if html is not None:
        _require_replaceable(page := files.destination(html), html_list.TITLE)
        files.write_bytes(page, html_list.render(url, entries, page))
    listed = [{**each.model_dump(mode="json"), "series": each.series} for each in entries]
    lines = [*_list_lines(url, entries), *([f"Wrote {html}"] if html else [])]
    return Output({"root": url, "bundles": listed}, lines)


def _require_replaceable(page: str, title: str) -> None:
    from hloflow.storage.fs import files

    file = files.stat(page)
    if file and file.size and f"<title>{title}".encode() not in files.read_bytes(page, 0, 1024):
        raise InputError(f"{page} is a file that `list` didn't write", "Choose another --html.")


def _list_lines(root: str, entries: Sequence[Entry]) -> Iterator[str]:
    head = ("bundle", "step", "verdict", "names", "finished (UTC)", "size", "perplexity")
    rows = [
        (
            entry.dest.removeprefix(f"{root}/") if entry.dest != root else entry.name,
            "" if entry.step is None else entry.step,
            entry.verdict,
            ",".join(entry.names),
            f"{entry.finished:%Y-%m-%d %H:%M}" if entry.finished else "",
            format_size(entry.bytes) if entry.is_bundle else "",
            f"{entry.quality.perplexity:.4g}" if entry.quality else "",
            ",".join(entry.targets),
            " ".join(f"{key}={value}" for key, value in entry.labels.items()),
            short_path(entry.source or ""),
        )
        for entry in entries
    ]
    filled = [c for c in zip((*head, "targets", "labels", "source"), *rows, strict=True) if _any(c)]
    yield from columns(zip(*filled, strict=True), indent="")
    for entry in entries:
        if entry.note:
            yield f"{entry.name}: {entry.note}"
    bundles = [entry for entry in entries if entry.is_bundle]
    yield f"{count(len(bundles), 'bundle')}, {format_size(sum(e.bytes for e in bundles))}"


def _any(column: Sequence[object]) -> bool:
    return any(cell != "" for cell in column[1:])


@command()
def promote(
    path: Annotated[
        str, argument("BUNDLE", "A bundle. With --undo or --remove, the path of a name.")
    ],
    name: Annotated[str | None, argument("[NAME]", "Such as prod. It lies beside BUNDLE.")] = None,
    allow_older: Annotated[
        bool, typer.Option("--allow-older", help="Move the name even to an earlier step.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Take back the name's last move.")] = False,
    remove: Annotated[
        bool, typer.Option("--remove", help="Delete the name, and leave its bundle.")
    ] = False,
) -> Output:
    """Point a name such as prod at a bundle, atomically, or undo its last move."""
    from hloflow.flows.launch import announce
    from hloflow.storage.fs import files
    from hloflow.tasks.operations.series import promotion

    if undo + remove + allow_older > 1 or not (name or undo or remove):
        raise InputError(
            "promote takes BUNDLE NAME, or one of --undo and --remove with the path of a name",
            "As in: hloflow promote out/checkpoint-900 prod; hloflow promote --undo out/prod",
        )
    url = files.absolute(path)
    named = files.join(url, name) if name else url
    if remove:
        left = promotion.remove(named)
        line = f"Removed the name {short_path(named)}; {short_path(left)} is still there"
        return Output({"status": "removed", "bundle": left}, [line])
    with showing_progress(quiet=True):
        moved = promotion.undo(named) if undo else promotion.promote(url, name or "", allow_older)
    announce(moved)
    if moved.status == "older":
        fix = "To go back, pass --allow-older, or take back the last move with --undo."
        raise InputError(str(moved), fix, **moved.model_dump(mode="json"))
    return Output(moved.model_dump(mode="json"), [str(moved)])


@command()
def prune(
    root: Root,
    keep: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many of each series' last bundles stay.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and delete nothing.")
    ] = False,
) -> Output:
    """Delete all but the last bundles of each series, and those that names need."""
    from hloflow.tasks.operations.series import pruning

    with showing_progress(quiet=True):
        done = pruning.prune(_entries(root)[1], keep, dry_run=dry_run)
    verb, freed = "would remove" if dry_run else "removed", sum(f.bytes for f in done.removed)
    rows = (
        (word, short_path(f.dest) + " (failed attempt)" * (f.verdict == "failed"), f.reason)
        for word, fates in ((verb, done.removed), ("kept", done.kept), ("couldn't", done.failed))
        for f in fates
    )
    lines = [
        *columns(rows, indent=""),
        f"{verb.capitalize()} {len(done.removed)}, {format_size(freed)}",
    ]
    document = {**done.model_dump(mode="json"), "dry_run": dry_run, "removed_bytes": freed}
    failure = StorageError(
        f"couldn't prune {some(fate.dest for fate in done.failed)}",
        "Mend the cause that is listed, and prune again.",
        **document,
    )
    return Output(document, lines, failure if done.failed else None)
