"""A model's reference, chosen by its origin. No framework is imported until it is started."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from hloflow.spec.sizes import format_size
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import packed_among
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.locate import factory
from hloflow.tasks.base.model import Model, Oracle, Reference, StoredValues
from hloflow.tasks.base.origin import (
    BundleOrigin,
    CheckpointOrigin,
    JaxOrigin,
    ModuleOrigin,
    Origin,
    SeveralOrigins,
    TorchOrigin,
)
from hloflow.tasks.base.process.memory import uncollected
from hloflow.tasks.sources.reference import memory
from hloflow.tasks.sources.reference.rounded import rounding_of
from hloflow.tasks.sources.reference.several import Member, SeveralOracles

_UNTOUCHED = (
    "the untouched module, read by the stock parser and run whole on stock XLA; "
    "inner values come from an instrumented copy"
)
_ROUNDED = (
    "the module on stock XLA, with its weights read by the stock parser and rounded for --dtype"
)
_PIECEWISE = (
    "the module on stock XLA, evaluated piecewise as it is too large to run whole: "
    f"in pieces of {format_size(memory.PIECE_BYTES)} of weights that share no cut with the "
    "bundle, and with the weights compared with stock libraries' reading of each"
)
_PROGRAMS = (
    "the source bundle's validated portable programs on stock XLA, with the new weights "
    "as their own format's library reads them"
)


def reference_for(model: Model) -> Reference | StoredValues | None:
    """Of a model that is transformed. An oracle is told only the types that its weights ship in."""
    shipped, whole = {name: tensor.dtype for name, tensor in model.weights.items()}, False
    match origin := model.origin:
        case CheckpointOrigin(versions=versions):
            peak = memory.of_checkpoint(model, origin)
            merged = ", and the LoRA adapter merged by PEFT" if origin.folders.adapter else ""
            pooled = ", and then sentence-transformers' own modules" if origin.pipeline else ""
            if origin.scheme and origin.packed:
                merged += (
                    f", on the weights that {origin.scheme['quant_method']}'s arithmetic gives"
                )
            description = (
                f"transformers {versions['transformers']} on PyTorch {versions['torch']}, "
                f"loaded by from_pretrained, with eager attention{merged}{pooled}"
            )
        case TorchOrigin():
            peak = memory.of_torch_module(model, origin)
            how = "made again by its factory" if factory.is_python(origin.source) else "reloaded"
            description = f"the module itself, {how} and run eagerly by PyTorch {origin.version}"
        case ModuleOrigin():
            peak, whole = memory.of_module(model, origin)
            rounded = any(shipped[name] != t.dtype for name, t in origin.weights.items())
            description = (_ROUNDED if rounded else _UNTOUCHED) if whole else _PIECEWISE
        case JaxOrigin():
            peak, whole = memory.of_module(model, origin.lowered)
            description = (
                f"the model itself, made again by its factory and run by JAX {origin.version}; "
                "inner values come from its StableHLO on stock XLA"
                if whole
                else f"what JAX {origin.version} lowered the model to: {_PIECEWISE}"
            )
        case SeveralOrigins():
            return _of_several(model, origin)
        case BundleOrigin(bundle):
            if origin.swapped is None:
                return StoredValues(bundle) if bundle.manifest.validation.cases else None
            if bundle.manifest.validation.status != "passed":
                return None
            peak = memory.of_stages(Weights(model.weights), bundle.manifest.functions.values())
            description = _PROGRAMS
    layers = origin.profile.layers if isinstance(origin, CheckpointOrigin) else ()
    resumes = bool(layers) or (isinstance(origin, ModuleOrigin) and not whole)
    packed, original = frozenset(packed_among(model.weights)), None
    if isinstance(origin, CheckpointOrigin):
        saved = replace(origin, cast_to=None, profile=origin.profile.replace(dtype="float32"))
        original = partial(_start, saved, shipped, whole, packed, {})
    module = origin.lowered if isinstance(origin, JaxOrigin) else origin
    unpacked = module.unpacked if isinstance(module, ModuleOrigin) and not whole else ()
    start = partial(_start, origin, shipped, whole, packed, model.tied)
    return Reference(
        description,
        peak,
        start,
        resumes,
        layers,
        original,
        rounding=rounding_of(model),
        unpacked_bytes=sum(model.weights[name].nbytes for name in unpacked),
    )


def _of_several(model: Model, origin: SeveralOrigins) -> Reference:
    members: dict[str, Member] = {}
    for name, each in origin.functions.items():
        weights = {own: model.weights.get(n, each.weights[own]) for own, n in each.names.items()}
        own = reference_for(replace(model, origin=each.origin, weights=weights, unrounded={}))
        assert isinstance(own, Reference)
        members[name] = own, each.names
    every = [own for own, _ in members.values()]
    return Reference(
        "; and ".join(dict.fromkeys(own.description for own in every)),
        max(own.peak_bytes for own in every),
        partial(SeveralOracles, members),
        resumes=all(own.resumes for own in every),
        rounding=rounding_of(model),
        unpacked_bytes=max(own.unpacked_bytes for own in every),
        several=True,
    )


def _start(
    origin: Origin,
    shipped: Mapping[str, str],
    fits_whole: bool,
    packed: frozenset[str],
    tied: Mapping[str, str],
    quantised: Mapping[str, LazyTensor] = MappingProxyType({}),
) -> Oracle:
    if isinstance(origin, CheckpointOrigin):
        with uncollected():
            from hloflow.tasks.sources.reference.huggingface.oracle import TransformersOracle
        copies = {key: quantised[owner] for key, owner in tied.items() if owner in quantised}
        return TransformersOracle(origin, shipped, packed, {**quantised, **copies})
    if isinstance(origin, TorchOrigin):
        from hloflow.tasks.sources.reference.torch import TorchOracle

        return TorchOracle(origin, shipped, quantised)
    if isinstance(origin, BundleOrigin):
        from hloflow.tasks.sources.reference.programs import ProgramsOracle

        return ProgramsOracle(origin.bundle, origin.swapped or {}, quantised)
    from hloflow.tasks.sources.reference.module import ModuleOracle

    assert not isinstance(origin, SeveralOrigins)
    if isinstance(origin, ModuleOrigin):
        return ModuleOracle(origin, shipped, fits_whole, quantised)
    from hloflow.tasks.sources.reference.jax import JaxOracle

    return JaxOracle(origin, ModuleOracle(origin.lowered, shipped, fits_whole, quantised))
