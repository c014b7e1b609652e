"""A bundle as a source: another store, more targets, or other weights, with no export."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from hloflow.spec import digests, dtypes
from hloflow.spec.errors import InputError, IntegrityError, did_you_mean, some
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.weights import ModelWeights
from hloflow.storage.checkpoints.table import open_checkpoints
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.restacked import restacked
from hloflow.tasks.base.locate.model_folder import CONFIG
from hloflow.tasks.base.model import LeftOut, Model, ReadRequest, Transforms, shipped_type
from hloflow.tasks.base.origin import BundleOrigin
from hloflow.tasks.base.survey import survey
from hloflow.tasks.sources.read.huggingface.reader import read_swapped
from hloflow.tasks.sources.read.leftovers import account_for

_NUMBER = re.compile(r"\d+")
_ONE_MODEL = "Swap in weights of the same model, or convert the checkpoint itself."


def read(request: ReadRequest) -> Model:
    bundle, options = Bundle.open(request.source), request.options
    manifest = bundle.manifest
    assets = {
        p.removeprefix("assets/"): bundle.read(p) for p in manifest.files if p.startswith("assets/")
    }
    programs = survey(manifest.functions, _programs(bundle), manifest.validation.precision)
    model = Model(
        kind=manifest.job.source_kind,
        frontend=manifest.job.frontend,
        functions={},
        programs=programs,
        weights=dict(ModelWeights(bundle)),
        buffers=frozenset(name for name, weight in manifest.weights.items() if weight.buffer),
        origin=BundleOrigin(bundle),
        assets=assets,
        notes=manifest.notes,
        stacked=manifest.stacked,
        left_out=None if manifest.left_out is None else LeftOut({}, checksums=manifest.left_out),
    )
    if options.checkpoint:
        return _with_other_weights(model, bundle, options.checkpoint, request)
    if options.inputs or options.expected:
        raise InputError(
            "a bundle has reference values only for the inputs that it was validated with",
            "Check others with `hloflow validate BUNDLE --against SOURCE --inputs FILE`.",
        )
    return replace(model, quantised=manifest.quantised, quality=manifest.quality)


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


def _with_other_weights(own: Model, bundle: Bundle, url: str, request: ReadRequest) -> Model:
    wanted = {name: tensor for name, tensor in own.weights.items() if name not in own.buffers}
    if CONFIG in own.assets:
        tuned = read_swapped(bundle, own, request)
        new = {name: tensor for name, tensor in tuned.weights.items() if name not in tuned.buffers}
        # Their values decide whether the bundle can do without one of two tied weights.
        tied = {*tuned.transforms.ties, *tuned.transforms.ties.values()}
        unused = [name for name in new if name not in wanted and name not in tied]
        _refuse_misfits(wanted, new, tuned.transforms, unused, request.options)
        if unused:
            raise InputError(
                f"the model in {url} uses {some(unused)}, and the bundle's programs don't",
                "Convert the checkpoint itself.",
            )
    else:
        found, names = open_checkpoints(url, request.options.second_checkpoint), frozenset(wanted)
        unused = [name for name in found if name not in own.weights]
        for name, stacking in own.stacked.items():
            if name in found and found[name].shape != stacking.shape:
                raise InputError(
                    f"{name} has the shape {list(found[name].shape)} in {url}, and had "
                    f"{list(stacking.shape)} in the bundle's source",
                    _ONE_MODEL,
                )
        saved, found = found, {n: restacked(t, own.stacked.get(n)) for n, t in found.items()}
        cast = frozenset(n for n in names if wanted[n].dtype == request.options.weight_dtype)
        transforms = Transforms(castable=cast, trained=names)
        _refuse_misfits(wanted, found, transforms, unused, request.options)
        notes = account_for(unused, request.options.leave_out, url, user="the bundle")
        new = {name: found[name] for name in wanted}
        origin = BundleOrigin(bundle, {name: saved[name] for name in wanted})
        tuned = replace(own, origin=origin, transforms=transforms, notes=tuple(notes))
    return replace(
        own,
        weights={**own.weights, **new},
        origin=tuned.origin,
        transforms=tuned.transforms,
        assets=tuned.assets,
        left_out=tuned.left_out,
        notes=tuple(dict.fromkeys((*own.notes, *tuned.notes))),
    )


def _refuse_misfits(
    wanted: Mapping[str, LazyTensor],
    new: Mapping[str, LazyTensor],
    transforms: Transforms,
    unused: list[str],
    options: Options,
) -> None:
    url, fix = options.checkpoint, _ONE_MODEL
    if missing := [name for name in wanted if name not in new]:
        raise InputError(f"{url} lacks {some(missing)}", did_you_mean(missing[0], unused, 0.8), fix)
    for name, old in wanted.items():
        asked = options.weight_dtype if name in transforms.castable else None
        dtype = shipped_type(new[name].dtype, asked)
        shape = transforms.replacements.get(name, new[name]).shape
        if (dtype, shape) != (old.dtype, old.shape):
            theirs, ours = dtypes.describe(dtype, shape), dtypes.describe(old.dtype, old.shape)
            raise InputError(f"{name} is {theirs} in {url}, and {ours} in the bundle", fix)
    patterns = {_NUMBER.sub("#", name) for name in wanted}
    for name, old in wanted.items():
        plain = options.dequantize or name in {*transforms.updates, *transforms.replacements}
        if _encoding(old) != (None if plain else _encoding(new[name])):
            raise InputError(f"{name} isn't quantised in {url} as it is in the bundle", fix)
    if deeper := [name for name in unused if _NUMBER.sub("#", name) in patterns]:
        raise InputError(f"{url} has more layers than the bundle: {some(deeper)}", fix)


def _encoding(tensor: LazyTensor) -> object:
    return tensor.encoding if isinstance(tensor, PackedTensor) else None
