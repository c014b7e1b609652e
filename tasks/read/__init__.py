"""Read: any source becomes a `Model`, without loading its weights."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from hloflow.storage import files
from hloflow.storage.bundle import is_bundle
from hloflow.tasks import child, factory, progress
from hloflow.tasks.job import Job
from hloflow.tasks.read.model import Model, Request


def _is_checkpoint(url: str) -> bool:
    configs = ("config.json", "adapter_config.json")
    return files.scheme(url) == "hf" or any(files.stat(files.join(url, name)) for name in configs)


# The first reader that recognises the source takes it; the last explains what isn't one.
_READERS: tuple[tuple[Callable[[str], bool], str], ...] = (
    (is_bundle, "bundle"),
    (lambda url: factory.is_python(url) or url.endswith(".pt2"), "python.reader"),
    (_is_checkpoint, "pytorch.reader"),
    (lambda _: True, "stablehlo.reader"),
)


def read(job: Job, *, weightless: bool = False) -> Model:
    progress.report(progress.Progress("read"))
    if files.scheme(job.source) == "hf" and not weightless and job.options.local_cluster:
        from hloflow.storage import hub

        hub.download(job.source)  # Once, for all the workers of this machine.
    request = Request(job.source, job.options, job.cache, weightless)
    return child.call(_read, request, doing=f"reading {job.source}")


def _read(request: Request) -> Model:
    name = next(name for recognises, name in _READERS if recognises(request.source))
    model: Model = importlib.import_module(f"{__name__}.{name}").read(request)
    return model
