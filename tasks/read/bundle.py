"""A bundle as a source: another store, more targets, or other weights, with no export."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.options import Options
from hloflow.storage import files
from hloflow.storage.bundle import Bundle
from hloflow.storage.checkpoints import open_checkpoint
from hloflow.storage.tensors import LazyTensor, cast
from hloflow.tasks.read.model import Model, Prebuilt, Reference, Request, StoredValues
from hloflow.tasks.read.programs_reference import ProgramsReference
from hloflow.tasks.read.pytorch.exported import library_versions
from hloflow.tasks.read.pytorch.reference import BLOCK_ELEMENTS, TransformersReference
from hloflow.tasks.read.pytorch.source import CONFIG, Source
from hloflow.tasks.read.survey import survey

_NUMBER = re.compile(r"\d+")


def read(request: Request) -> Model:
    bundle, options = Bundle.open(request.source), request.options
    manifest = bundle.manifest
    assets = {
        p.removeprefix("assets/"): bundle.read(p) for p in manifest.files if p.startswith("assets/")
    }
    model = Model(
        kind=manifest.job.source_kind,
        functions={},
        programs=survey(
            manifest.functions, {key: bundle.program(key) for key in manifest.programs}
        ),
        executables={(e.target, e.program): Prebuilt(bundle, e) for e in manifest.executables},
        weights=dict(bundle.weights),
        buffers=frozenset(name for name, weight in manifest.weights.items() if weight.buffer),
        reference=StoredValues(bundle) if manifest.validation.cases else None,
        assets=assets,
        notes=manifest.notes,
    )
    if options.checkpoint:
        return _with_other_weights(model, bundle, options.checkpoint, options)
    if options.inputs or options.expected:
        raise InputError(
            "a bundle has reference values only for the inputs that it was validated with",
            "Check others with `hloflow validate BUNDLE --against SOURCE --inputs FILE`.",
        )
    return model


def _with_other_weights(model: Model, bundle: Bundle, checkpoint: str, options: Options) -> Model:
    found = open_checkpoint(checkpoint)
    wanted = {name: tensor for name, tensor in model.weights.items() if name not in model.buffers}
    new = {name: cast(found[name], options.weight_dtype, name) for name in wanted if name in found}
    unused = [name for name in found if name not in model.weights]
    _refuse_misfits(wanted, new, unused, checkpoint)
    reference: Reference | None = None
    if CONFIG in model.assets:
        reference = _transformers_reference(bundle, checkpoint, new, model.buffers, options)
    elif bundle.manifest.validation.status == "passed":
        reference = ProgramsReference(bundle, {name: found[name] for name in new})
    notes = [f"The checkpoint's {some(unused)} went unused."] if unused else []
    return replace(
        model, weights={**model.weights, **new}, reference=reference, notes=(*model.notes, *notes)
    )


def _refuse_misfits(
    wanted: Mapping[str, LazyTensor], new: Mapping[str, LazyTensor], unused: list[str], url: str
) -> None:
    fix = "Swap in weights of the same model, or convert the checkpoint itself."
    if missing := [name for name in wanted if name not in new]:
        raise InputError(f"{url} lacks {some(missing)}", did_you_mean(missing[0], unused, 0.8), fix)
    for name, old in wanted.items():
        if (new[name].dtype, new[name].shape) != (old.dtype, old.shape):
            theirs, ours = (dtypes.describe(t.dtype, t.shape) for t in (new[name], old))
            raise InputError(f"{name} is {theirs} in {url}, and {ours} in the bundle", fix)
    patterns = {_NUMBER.sub("#", name) for name in wanted}
    if deeper := [name for name in unused if _NUMBER.sub("#", name) in patterns]:
        raise InputError(f"{url} has more layers than the bundle: {some(deeper)}", fix)


def _transformers_reference(
    bundle: Bundle,
    checkpoint: str,
    weights: Mapping[str, LazyTensor],
    buffers: frozenset[str],
    options: Options,
) -> Reference:
    """With the checkpoint's own config where it has one, so that a changed setting is caught."""
    configured = files.stat(files.join(checkpoint, CONFIG))
    folder = checkpoint if configured else files.join(bundle.root, "assets")
    stages = (stage for f in bundle.manifest.functions.values() for stage in f.stages)
    probes = (spec.name for stage in stages for spec in stage.outputs if ":" in spec.name)
    largest = max(math.prod(tensor.shape) for tensor in weights.values())
    return TransformersReference(
        source=Source(folder, checkpoint, None, options.trust_remote_code),
        dtype=bundle.manifest.validation.precision or "float32",
        cast_to=options.weight_dtype,
        layers=tuple(dict.fromkeys(probe.rpartition(":")[0] for probe in probes)),
        weights=tuple(weights),
        buffers=tuple(buffers),
        versions=library_versions(),
        memory=8 * largest + 24 * min(largest, BLOCK_ELEMENTS),
    )
