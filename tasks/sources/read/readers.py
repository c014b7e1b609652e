"""Read: any source becomes a `Model`, without loading its weights."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from hloflow.spec.errors import InputError
from hloflow.storage import hub
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate import exports, factory
from hloflow.tasks.base.locate.inventory import is_checkpoint
from hloflow.tasks.base.locate.model_folder import CONFIG
from hloflow.tasks.base.model import Model, ReadRequest
from hloflow.tasks.base.process import child, progress

# The first reader that recognises the source takes it; the last explains what isn't one.
_READERS: tuple[tuple[Callable[[str], bool], str], ...] = (
    (is_bundle, "bundle"),
    (lambda url: factory.is_python(url) or url.endswith(".pt2"), "python.reader"),
    (is_checkpoint, "huggingface.reader"),
    (lambda _: True, "stablehlo.reader"),
)


def read(job: Job, *, weightless: bool = False) -> Model:
    progress.report("read")
    for url in job.locations if job.options.local_cluster and not weightless else ():
        if files.scheme(url) == "hf":
            # Once, for all the workers of this machine.
            hub.download(url, lambda name: progress.report("read", doing=f"downloading {name}"))
    progress.report("read", doing="opening the source")
    request = ReadRequest(job.source, job.reading, job.cache, weightless)
    return child.call(_read, request, doing=f"reading {job.source}")


def _read(request: ReadRequest) -> Model:
    name = next(name for recognises, name in _READERS if recognises(request.source))
    takes_arguments = name == "stablehlo.reader" or (
        name == "bundle" and not Bundle.open(request.source).asset(CONFIG)
    )
    if request.options.second_checkpoint and not takes_arguments:
        raise InputError(
            "only a StableHLO export, or its bundle, takes a second --checkpoint",
            "Give one checkpoint that has all the weights.",
        )
    model: Model = importlib.import_module(f"{__package__}.{name}").read(request)
    may_have_one = name in ("stablehlo.reader", "python.reader")
    if may_have_one and (description := exports.description_of(request.source)):
        from hloflow.tasks.sources.read.huggingface.named_tokenizer import with_tokenizer

        return with_tokenizer(model, description.url, request)
    return model
