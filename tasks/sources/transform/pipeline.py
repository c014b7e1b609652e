"""Transform: the weights that were read become the weights that ship. Only ties are read now."""

from __future__ import annotations

from dataclasses import replace

from hloflow.spec.dtypes import HALF_PRECISION
from hloflow.spec.options import Options
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import PackedTensor, packed_among
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import LeftOut, Model, Transforms, shipped_type
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.read.readers import read
from hloflow.tasks.sources.transform.cast import cast, dequantised
from hloflow.tasks.sources.transform.lora import merged
from hloflow.tasks.sources.transform.screen import screened, screened_parts
from hloflow.tasks.sources.transform.ties import settle_ties
from hloflow.tasks.sources.transform.whole import require_whole


def read_model(job: Job, weightless: bool = False) -> Model:
    """Read the source, and make its weights the ones that ship. Neither loads any of those."""
    model = read(job, weightless=weightless)
    if not weightless:
        model = require_whole(model, job.options, job.cache.root)
        if model.left_out and model.left_out.tensors:
            model = replace(model, left_out=_recorded(model.left_out))
    return transform(model, job.options)


def _recorded(left_out: LeftOut) -> LeftOut:
    """With an adapter merged, and the checksums by which an export knows them again."""
    tensors, transforms = dict(left_out.tensors), left_out.transforms
    for name in tensors.keys() & transforms.replacements:
        tensors[name] = cast(transforms.replacements[name], tensors[name].dtype, name)
    for name in tensors.keys() & transforms.updates:
        tensors[name] = merged(tensors[name], transforms.updates[name], name)
    size, checksums = sum(tensor.nbytes for tensor in tensors.values()), {}
    with progress.aside("digest what is left out", total=size, unit="bytes") as advance:
        for name, tensor in tensors.items():
            checksums[name] = tensor.checksum()
            advance(tensor.nbytes)
    return LeftOut(tensors, checksums=checksums)


def transform(model: Model, options: Options) -> Model:
    """Cast for --dtype, dequantise, merge an adapter, settle ties, and screen for NaN."""
    transforms, weights, saved = (
        model.transforms,
        dict(model.weights),
        _before_rounding(model, options),
    )
    for name in transforms.castable:
        weights[name] = cast(weights[name], options.weight_dtype, name)
    packed = packed_among({name: weights[name] for name in transforms.castable})
    for name in packed:
        checked = screened_parts(packed[name], name)
        weights[name] = dequantised(checked, name) if options.dequantize else checked
    if not options.dequantize and (grown := packed.keys() & transforms.updates):
        note = f"The adapter changes {len(grown)} packed weights, which are stored as plain ones."
        model = replace(model, notes=(*model.notes, note))
    # Whole tensors come first: an embedding may be both saved and adapted.
    for name, tensor in transforms.replacements.items():
        weights[name] = cast(tensor, weights[name].dtype, name)
    for name, update in transforms.updates.items():
        weights[name] = merged(weights[name], update, name)
    model = settle_ties(replace(model, weights=weights), options)
    trained = {
        name: screened(model.weights[name], name, only_nan=not transforms.names_tell_infinities)
        for name in transforms.trained & model.weights.keys()
    }
    saved = {name: tensor for name, tensor in saved.items() if name in model.weights}
    rounded = {
        n: cast(saved[n], options.weight_dtype, n) for n in transforms.rounded_in_use & {*saved}
    }
    return replace(
        model,
        weights={**model.weights, **trained},
        transforms=Transforms(),
        unrounded=saved,
        as_computed={name: cast(tensor, "float32", name) for name, tensor in rounded.items()},
    )


def _before_rounding(model: Model, options: Options) -> dict[str, LazyTensor]:
    """In f32 and with the adapter in it, each plain weight that --dtype rounds to a half type."""
    transforms, asked, saved = model.transforms, options.weight_dtype, {}
    for name in transforms.castable | transforms.rounded_in_use if asked in HALF_PRECISION else ():
        tensor = transforms.replacements.get(name, model.weights[name])
        if shipped_type(tensor.dtype, asked) != tensor.dtype and not isinstance(
            tensor, PackedTensor
        ):
            tensor, update = cast(tensor, "float32", name), transforms.updates.get(name)
            saved[name] = merged(tensor, update, name) if update else tensor
    return saved
