"""An export, read so that it can be compared with a bundle that was made from it before.

The first releases stored every weight in its source's order, and wrote `cache['k0']` for an input
that is now `cache.k0`. Of a source with several functions, they read only the main one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hloflow.spec.manifest import READER, Manifest
from hloflow.spec.signature import plain_name
from hloflow.spec.wiring import parts
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.restacked import restacked
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import Model
from hloflow.tasks.base.origin import JaxOrigin, ModuleOrigin


def as_one_function(job: Job, functions: Mapping[str, Any], manifest: Manifest) -> Job | None:
    """The job that reads only the main function, if the bundle has that alone of the source's."""
    if manifest.job.reader == READER or not len(manifest.functions) == 1 < len(parts(functions)):
        return None
    return replace(job, options=job.options.replace(entry=next(iter(functions))))


def as_stored_in(model: Model, manifest: Manifest) -> Model:
    """With the bundle's order of each weight, and its names for the inputs."""
    origin = model.origin
    module = origin.lowered if isinstance(origin, JaxOrigin) else origin
    if not isinstance(module, ModuleOrigin):
        return model
    names = {plain_name(spec.name): spec.name for spec in manifest.main.inputs}
    stacked = {
        name: how
        for name, how in manifest.stacked.items()
        if name in module.weights and module.weights[name].shape == how.shape
    }
    arguments = (
        a.replace(name=names.get(a.name, a.name)) if a.kind == "input" else a
        for a in module.arguments
    )
    module = replace(module, arguments=tuple(arguments), stacked=stacked)
    functions = {
        key: replace(f, inputs=tuple(s.replace(name=names.get(s.name, s.name)) for s in f.inputs))
        for key, f in model.functions.items()
    }

    def stored(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        return {name: restacked(tensor, stacked.get(name)) for name, tensor in weights.items()}

    return replace(
        model,
        origin=replace(origin, lowered=module) if isinstance(origin, JaxOrigin) else module,
        functions=functions,
        weights=stored(model.weights),
        unrounded=stored(model.unrounded),
        stacked=stacked,
    )
