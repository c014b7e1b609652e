"""Transform: the weights that were read become the weights that ship. Only ties are read now."""

from __future__ import annotations

from dataclasses import replace

from hloflow.spec.options import Options
from hloflow.storage.tensors.packed import packed_among
from hloflow.tasks.job import Job
from hloflow.tasks.model import Model, Pending
from hloflow.tasks.read.readers import read
from hloflow.tasks.transform.cast import cast, dequantised
from hloflow.tasks.transform.lora import merged
from hloflow.tasks.transform.screen import screened, screened_parts
from hloflow.tasks.transform.ties import settle_ties
from hloflow.tasks.transform.whole import require_whole


def read_model(job: Job, weightless: bool = False) -> Model:
    """Read the source, and make its weights the ones that ship. Neither loads any."""
    model = read(job, weightless=weightless)
    if not weightless:
        model = require_whole(model, job.options, job.cache.root)
    return transform(model, job.options)


def transform(model: Model, options: Options) -> Model:
    """Cast for --dtype, dequantise, merge an adapter, settle ties, and screen for NaN."""
    pending, weights = model.pending, dict(model.weights)
    for name in pending.castable:
        weights[name] = cast(weights[name], options.weight_dtype, name)
    packed = packed_among({name: weights[name] for name in pending.castable})
    for name in packed:
        checked = screened_parts(packed[name], name)
        weights[name] = dequantised(checked, name) if options.dequantize else checked
    if not options.dequantize and (grown := packed.keys() & pending.updates):
        note = f"The adapter changes {len(grown)} packed weights, which are stored as plain ones."
        model = replace(model, notes=(*model.notes, note))
    # Whole tensors come first: an embedding may be both saved and adapted.
    for name, tensor in pending.replacements.items():
        weights[name] = cast(tensor, weights[name].dtype, name)
    for name, update in pending.updates.items():
        weights[name] = merged(weights[name], update, name)
    model = settle_ties(replace(model, weights=weights), options)
    trained = {
        name: screened(model.weights[name], name, only_nan=not pending.names_tell_infinities)
        for name in pending.trained & model.weights.keys()
    }
    return replace(model, weights={**model.weights, **trained}, pending=Pending())
