"""Stream: a shard's bytes go from the source to the store, unless they are there already."""

from __future__ import annotations

from dataclasses import dataclass

from hloflow.spec.options import Options
from hloflow.storage.bundle.store import Shard, WrittenShard
from hloflow.storage.bundle.weights import STORES
from hloflow.storage.fs import files
from hloflow.tasks.base.process import page_cache, progress
from hloflow.tasks.steps.dest.workspace import Workspace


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

    workspace.confirm()
    with progress.advancing("stream") as advance:
        written = STORES[options.store].write(workspace.root, shard, advance)
        workspace.record(shard, written)
    # The reference is still reading the source.
    urls = (files.join(workspace.root, path) for path in written.files)
    page_cache.make_room(urls, workspace.weight_bytes)
    return Streamed(written, shard.nbytes)
