"""Exporting a bundle, on the cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hloflow.flows import steps
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.declaration import Location, flow
from hloflow.flows.results import Result, concluded, unfinished
from hloflow.spec.export import ExportOptions, ExportSummary, parse_export_options
from hloflow.spec.manifest import FileRecord
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.operations.export import exporter
from hloflow.tasks.operations.export.huggingface.folder import Folder, Shard


@flow("export", "bundle", "dest")
def export(
    bundle: Location, dest: Location, options: ExportOptions, scheduler: str | None = None
) -> ExportSummary:
    """Write a bundle in another format, checked against its reference values.

    Args:
        bundle: A bundle's folder or URL.
        dest: Where the export goes.
        options: The format, and how to write it.
        scheduler: Run on this Dask scheduler and not on a local cluster.
    """
    return concluded(
        export,
        lambda: _export(bundle, dest, options, scheduler),
        _result,
        lambda error: Result(unfinished(error)),
    )


def _result(made: ExportSummary) -> Result:
    state = "is up to date" if made.up_to_date else "is written"
    return Result(f"Done: {made.dest} {state}; validation {made.validation}")


def _export(bundle: str, dest: str, options: ExportOptions, scheduler: str | None) -> ExportSummary:
    bundle, dest = Bundle.open(bundle).root, files.destination(dest)
    options = parse_export_options(options.model_dump())
    with connect(Options(scheduler=scheduler, workers=1)) as workers:
        workers.require_reach([bundle], f"{dest}.hloflow-probe")
        # The exporter refuses what its machine can't hold. This reserves that memory for it.
        memory = min(exporter.memory_needed(bundle, options), workers.memory_limit // 2)
        workers.task_bytes = {"export": memory}
        if options.to == exporter.HUGGING_FACE:
            return exporter.export(bundle, dest, options, _OnWorkers(workers))
        return workers.run(steps.export[options.to], bundle, dest, options)


@dataclass(frozen=True)
class _OnWorkers:
    """Each shard of a Hugging Face folder is a task of its own."""

    workers: Workers

    def lay_out(self, bundle: Bundle, options: ExportOptions) -> Folder:
        return self.workers.run(steps.lay_out_export, bundle, options)

    def write(self, root: str, shards: Sequence[Shard]) -> list[FileRecord]:
        with self.workers.stopping_on_failure():
            started = [self.workers.submit(steps.stream_export, root, shard) for shard in shards]
            return self.workers.results(started)

    def check(
        self, bundle: Bundle, root: str, folder: Folder, options: ExportOptions
    ) -> tuple[str, float]:
        return self.workers.run(steps.check_export, bundle, root, folder, options)
