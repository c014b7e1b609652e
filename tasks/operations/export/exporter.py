"""Export: a bundle's function in another format, checked before it is published."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass

from hloflow.spec import digests
from hloflow.spec.errors import InputError, missing_extra
from hloflow.spec.export import ONLY_FOR, ExportOptions, ExportSummary
from hloflow.spec.sizes import GIB
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.operations.export.function import ExportedFunction
from hloflow.tasks.operations.export.huggingface import folder, writing
from hloflow.tasks.steps.dest.export_destination import Destination

HUGGING_FACE = "huggingface"

_REVISION = "0.1.0"
"""Part of every export's key. Change it only when earlier exports are known to be wrong."""


@dataclass(frozen=True)
class ExportFormat:
    """Its module in this package has `write` and `run`. A Hugging Face folder has a package."""

    title: str
    extra: str | None = None
    packages: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ("",)
    marker_file: str | None = None
    """A file that every folder of this format has. None where the export is one file."""


FORMATS = {
    HUGGING_FACE: ExportFormat(
        "Hugging Face folder", "torch", ("torch", "transformers"), marker_file="config.json"
    ),
    "stablehlo": ExportFormat("StableHLO module", suffixes=(".mlir", ".mlirbc")),
    "savedmodel": ExportFormat(
        "SavedModel", "tensorflow", ("tensorflow",), marker_file="saved_model.pb"
    ),
    "orbax": ExportFormat(
        "Orbax export",
        "orbax",
        ("orbax", "tensorstore", "flatbuffers"),
        marker_file="program.jaxexport",
    ),
    "coreml": ExportFormat(
        "Core ML package",
        "coreml",
        ("coremltools", "stablehlo_coreml"),
        (".mlpackage",),
        "Manifest.json",
    ),
}


def require_suffix(dest: str, options: ExportOptions) -> None:
    kind = FORMATS[options.to]
    if not dest.endswith(kind.suffixes):
        raise InputError(
            f"{dest} can't be a {kind.title}", f"End DEST in {' or '.join(kind.suffixes)}."
        )


def _prepare(
    bundle: str, dest: str, options: ExportOptions
) -> tuple[ExportedFunction, Destination]:
    opened, dest = Bundle.open(bundle), files.destination(dest)
    made_from: tuple[object, ...]
    if options.to == HUGGING_FACE:
        folder.require_transformers_model(opened)
        subject = ExportedFunction(opened, next(iter(opened.manifest.functions)), options)
        made_from = folder.assets_digest(opened), options.dequantize, options.leave_out
    else:
        subject = ExportedFunction.of(opened, options)
        made_from = subject.name, subject.function.identity
    require_suffix(dest, options)
    kind = FORMATS[options.to]
    key = digests.digest_of(
        *made_from,
        subject.bundle.manifest.weights_digest,
        options.model_dump(exclude={"overwrite", "function", *ONLY_FOR[HUGGING_FACE]}),
        _REVISION,
    )
    place = Destination(dest, key[:32], kind.title, kind.marker_file)
    place.require_apart_from(subject.bundle.root)
    return subject, place


def is_exported(bundle: str, dest: str, options: ExportOptions) -> bool:
    """Whether DEST looks like this very export, without reading a folder's files."""
    return _holds_export(_prepare(bundle, dest, options)[1], options, quick=True)


def _holds_export(place: Destination, options: ExportOptions, *, quick: bool = False) -> bool:
    """One that was never checked will do only for a job that declines the check."""
    checked = options.no_validate or _verdict(place, options)["validation"] == "passed"
    return checked and place.is_current(quick=quick)


def memory_needed(bundle: str, options: ExportOptions) -> int:
    """Roughly, for scheduling: the libraries, and the copies of what is held at once."""
    if options.to == HUGGING_FACE:
        return GIB
    size = ExportedFunction.of(Bundle.open(bundle), options).weight_bytes
    whole = options.to == "coreml" or options.weights == "inline"
    return GIB + (10 * size if whole else min(4 * size, GIB))


def export(
    bundle: str, dest: str, options: ExportOptions, runner: writing.Runner | None = None
) -> ExportSummary:
    """Write a bundle in another format, check that against its reference values, and publish.

    A Hugging Face folder is written by the `runner`, and by default by threads of this process.
    """
    subject, place = _prepare(bundle, dest, options)
    made = ExportSummary(dest=place.url, format=options.to, function=subject.name)
    if _holds_export(place, options):
        return made.replace(up_to_date=True, **_verdict(place, options))
    place.require_free(options.overwrite)
    kind = FORMATS[options.to]
    # A runner's workers need the packages, and its driver doesn't.
    if kind.extra and not runner and not all(map(importlib.util.find_spec, kind.packages)):
        raise missing_extra(kind.extra, f"exporting to {options.to}")
    streamed, records = options.to == HUGGING_FACE, None
    with place.staging(streamed=streamed) as path:
        if streamed:
            runner = runner or writing.InThisProcess()
            made, records = writing.build(subject, path, made, runner)
        else:
            made = child.call(_build, subject, path, made, doing=f"exporting to {options.to}")
        place.require_free(options.overwrite)
        size = place.publish(path, made.validation, made.checked, records)
    progress.report("check", finished=True)
    return made.replace(bytes=size)


def _verdict(place: Destination, options: ExportOptions) -> dict[str, str]:
    """What was found when DEST was made. One file is always checked, unless that was declined."""
    if receipt := place.receipt():
        return {"validation": receipt.validation, "checked": receipt.checked}
    return {"validation": "skipped" if options.no_validate else "passed"}


def _build(subject: ExportedFunction, path: str, made: ExportSummary) -> ExportSummary:
    from hloflow.tasks.operations.export.builder import build

    return build(subject, path, made)
