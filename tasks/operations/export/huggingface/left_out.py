"""What the bundle left out of its model, such as a vision tower, read again from its source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hloflow.spec.errors import HloflowError, InputError, did_you_mean, first_line, some
from hloflow.spec.export import ExportOptions
from hloflow.spec.options import Options, is_named
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.bundle.store import TensorStream
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.job import Job, recorded_options
from hloflow.tasks.sources.read.leftovers import OF_THE_MODEL, flags_for
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.publish.provenance import read_provenance


@dataclass(frozen=True)
class _Recorded(LazyTensor):
    """A source's tensor, which must still be what it was at the conversion."""

    source: LazyTensor
    name: str
    recorded: str
    url: str

    def chunks(self) -> Iterator[memoryview]:
        yield from (stream := TensorStream(self.source, lambda _: None))
        if stream.checksum != self.recorded:
            raise _changed(self.url, [self.name])


def _changed(url: str, names: list[str]) -> InputError:
    return InputError(
        f"{url} has changed since the bundle was made: it no longer has the same {some(names)}",
        "Name a copy of the source as it was with --source, or convert it again.",
    )


def left_out_tensors(bundle: Bundle, options: ExportOptions) -> dict[str, LazyTensor]:
    """All of them, but for those that `--leave-out` names."""
    recorded, patterns = bundle.manifest.left_out, options.leave_out
    if recorded is None:
        _require_nothing_unrecorded(bundle, patterns)
        return {}
    for pattern in patterns:
        if not any(is_named(name, [pattern]) for name in recorded):
            raise InputError(
                f"--leave-out {pattern} names nothing that the export would take from the source",
                did_you_mean(pattern, recorded)
                or (f"That is {some(recorded)}." if recorded else "It takes nothing from there."),
            )
    wanted = [name for name in recorded if not is_named(name, patterns)]
    if not wanted:
        return {}
    try:
        job = _job_of(bundle, options)
        found = read_model(job).left_out
    except HloflowError as error:
        raise InputError(
            f"the bundle doesn't hold {some(wanted)}, and its source can't be read: "
            f"{first_line(error)}",
            "If the source has moved, name it with --source.",
            f"To export the model without that, pass {flags_for(wanted)}.",
        ) from None
    same = found.checksums if found else {}
    if differing := [name for name in wanted if same.get(name) != recorded[name]]:
        raise _changed(job.source, differing)
    tensors = ((name, found.tensors[name]) for name in wanted if found)
    return {n: _Recorded(t.dtype, t.shape, t, n, recorded[n], job.source) for n, t in tensors}


def _job_of(bundle: Bundle, options: ExportOptions) -> Job:
    """The job that read the checkpoint, which may be that of a bundle that this was made from."""
    seen = set[str]()
    while (origin := read_provenance(bundle)) and bundle.root not in seen:
        seen.add(bundle.root)
        checkpoint, source = origin.paths.get("checkpoint"), options.source or origin.source
        if checkpoint or not is_bundle(source):
            own = {"checkpoint": checkpoint, "trust_remote_code": options.trust_remote_code}
            recorded = recorded_options(bundle.manifest).model_dump()
            return Job.prepare(source, Options(**{**recorded, **own, "target": ["none"]}))
        bundle, options = Bundle.open(source), options.model_copy(update={"source": None})
    raise InputError("the bundle doesn't say where it came from")


def _require_nothing_unrecorded(bundle: Bundle, patterns: list[str]) -> None:
    """An earlier release noted what it left out, and recorded no checksums."""
    notes = [n for n in bundle.manifest.notes if any(f"{kind}: " in n for kind in OF_THE_MODEL)]
    if notes and "*" not in patterns:
        raise InputError(
            "the bundle isn't the whole model, and it has no checksums of the rest",
            notes[0],
            "Convert its source to a new DEST, or export it without that with --leave-out '*'.",
        )
