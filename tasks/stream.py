"""Stream: a shard's bytes go from the source to the store, unless they are there already."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hloflow.spec.options import Options
from hloflow.storage.bundle.store import Shard, WrittenShard
from hloflow.storage.bundle.weights import STORES
from hloflow.storage.fs import files
from hloflow.tasks.dest.workspace import Workspace
from hloflow.tasks.process import page_cache, progress

_REPORT_SECONDS = 0.2


@dataclass(frozen=True)
class Streamed:
    written: WrittenShard
    fresh_bytes: int
    """Weight bytes written in this run."""


def stream_shard(shard: Shard, options: Options, workspace: Workspace) -> Streamed:
    progress.report("stream")
    if finished := workspace.finished(shard):
        progress.report("stream", shard.nbytes)
        return Streamed(finished, 0)

    unreported, last = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal unreported, last
        unreported += count
        if time.monotonic() - last > _REPORT_SECONDS:
            progress.report("stream", unreported)
            unreported, last = 0, time.monotonic()

    workspace.confirm()
    written = STORES[options.store].write(workspace.root, shard, advance)
    workspace.record(shard, written)
    # The reference is still reading the source.
    page_cache.make_room(
        (files.join(workspace.root, p) for p in written.files), workspace.weight_bytes
    )
    progress.report("stream", unreported)
    return Streamed(written, shard.nbytes)
