"""Transform: the weights that were read become the weights that ship. Only ties are read now."""

from __future__ import annotations

from dataclasses import replace

from hloflow.spec.options import Options
from hloflow.tasks.model import Model, Pending
from hloflow.tasks.transform.cast import cast
from hloflow.tasks.transform.lora import merged
from hloflow.tasks.transform.screen import screened
from hloflow.tasks.transform.ties import settle_ties


def transform(model: Model, options: Options) -> Model:
    """Cast for --dtype, merge an adapter, settle ties, and screen for NaN."""
    pending, weights = model.pending, dict(model.weights)
    for name in pending.castable:
        weights[name] = cast(weights[name], options.weight_dtype, name)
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
