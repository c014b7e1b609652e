"""A bundle as a source: another store, more targets, or other weights, with no export."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from hloflow.spec import digests, dtypes
from hloflow.spec.errors import InputError, IntegrityError, did_you_mean, some
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.tensors.lazy import LazyTensor, cast
from hloflow.tasks.locate.model_folder import CONFIG
from hloflow.tasks.model import Model, Request, StoredValues
from hloflow.tasks.read.huggingface.swap import read_swapped
from hloflow.tasks.read.leftovers import account_for
from hloflow.tasks.reference.programs import ProgramsReference
from hloflow.tasks.survey import survey
from hloflow.tasks.transform.screen import screened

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
        programs=survey(manifest.functions, _programs(bundle)),
        weights=dict(bundle.weights),
        buffers=frozenset(name for name, weight in manifest.weights.items() if weight.buffer),
        reference=StoredValues(bundle) if manifest.validation.cases else None,
        assets=assets,
        notes=manifest.notes,
    )
    if options.checkpoint:
        return _with_other_weights(model, bundle, options.checkpoint, request)
    if options.inputs or options.expected:
        raise InputError(
            "a bundle has reference values only for the inputs that it was validated with",
            "Check others with `hloflow validate BUNDLE --against SOURCE --inputs FILE`.",
        )
    return model


def _programs(bundle: Bundle) -> dict[str, bytes]:
    """A program's name goes into paths and into the cache's keys, so it must be its true digest."""
    programs = {key: bundle.program(key) for key in bundle.manifest.programs}
    for key, program in programs.items():
        if key != digests.digest(program)[:32]:
            raise IntegrityError(
                f"the program that {bundle.root} calls {key} isn't the one of that digest",
                "The bundle was edited. Convert its source again.",
                damaged=[bundle.manifest.programs[key]],
            )
    return programs


def _with_other_weights(model: Model, bundle: Bundle, checkpoint: str, request: Request) -> Model:
    options = request.options
    wanted = {name: tensor for name, tensor in model.weights.items() if name not in model.buffers}
    if CONFIG in model.assets:
        tuned = read_swapped(bundle, request)
        new = {name: tensor for name, tensor in tuned.weights.items() if name not in tuned.buffers}
        unused = [name for name in new if name not in wanted]
        _refuse_misfits(wanted, new, unused, checkpoint)
        if unused:
            raise InputError(
                f"the model in {checkpoint} uses {some(unused)}, and the bundle's programs don't",
                "Convert the checkpoint itself.",
            )
        model = replace(model, reference=tuned.reference, assets=tuned.assets)
        notes = list(tuned.notes)
    else:
        found = open_checkpoint(checkpoint)
        new = {
            n: screened(cast(t, options.weight_dtype, n), n, only_nan=True)
            for n, t in found.items()
        }
        unused = [name for name in found if name not in model.weights]
        _refuse_misfits(wanted, new, unused, checkpoint)
        notes = account_for(unused, options.leave_out, checkpoint, user="the bundle")
        validated = bundle.manifest.validation.status == "passed"
        reference = ProgramsReference(bundle, {n: found[n] for n in wanted}) if validated else None
        model = replace(model, reference=reference)
    weights = {**model.weights, **{name: new[name] for name in wanted}}
    return replace(model, weights=weights, notes=tuple(dict.fromkeys((*model.notes, *notes))))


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
