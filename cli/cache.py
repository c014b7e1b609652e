"""`cache`."""

from __future__ import annotations

import math
import time
from enum import StrEnum
from typing import Annotated

import typer

from hloflow.cli.flags import command, flag
from hloflow.cli.output import Output, columns, count
from hloflow.spec.errors import InputError
from hloflow.spec.sizes import format_size, parse_size


class Action(StrEnum):
    show = "show"
    prune = "prune"


@command()
def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.show,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Prune only what is unused for this long."),
    ] = None,
    max_size: Annotated[
        str | None, flag("SIZE", "Prune the least recently used down to this.")
    ] = None,
) -> Output:
    """Show the cache (HLOFLOW_CACHE_DIR), or prune it: wholly, unless a limit is given."""
    from hloflow.storage.cache import KINDS, Cache, default_root

    store, removed = Cache(default_root()), []
    limited = older_than is not None or max_size is not None
    if pruning := action is Action.prune:
        try:
            most = None if max_size is None else parse_size(max_size)
        except ValueError as error:
            raise InputError(f"--max-size: {error}") from None
        since = time.time() - older_than * 86400 if older_than is not None else -math.inf
        removed = store.prune(unused_since=since if limited else math.inf, max_bytes=most)
    elif limited:
        raise InputError(
            "--older-than and --max-size are for pruning", "Run `hloflow cache prune`."
        )

    sizes = {kind: [entry.size for entry in store.entries(kind)] for kind in KINDS}
    freed = sum(entry.size for entry in removed)
    document = {
        "root": store.root,
        "kinds": {kind: {"entries": len(held), "bytes": sum(held)} for kind, held in sizes.items()},
        "bytes": sum(map(sum, sizes.values())),
        "removed_bytes": freed,
    }
    rows = (
        (kind, count(len(held), "file"), format_size(sum(held))) for kind, held in sizes.items()
    )
    done = [f"Removed {count(len(removed), 'file')}, {format_size(freed)}"] if pruning else []
    return Output(document, [*done, store.root, *columns(rows)])
