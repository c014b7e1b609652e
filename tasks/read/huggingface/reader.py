"""Reads a Hugging Face checkpoint. PyTorch is imported only if the export isn't cached."""

from __future__ import annotations

import json
from collections.abc import Mapping

from hloflow.spec import digests
from hloflow.spec.errors import missing_extra, some
from hloflow.spec.generation import FORWARD, IDS, PREFILL
from hloflow.storage.tensors.lazy import AbsentTensor, InlineTensor, LazyTensor, cast
from hloflow.tasks.locate.model_folder import CONFIG, Source, locate
from hloflow.tasks.model import Function, Model, Request
from hloflow.tasks.process.memory import uncollected
from hloflow.tasks.read.huggingface import sentence_modules
from hloflow.tasks.read.huggingface.checkpoint import (
    read_config,
    read_weights,
    refuse_loose_weights,
    specs_of,
)
from hloflow.tasks.read.huggingface.exported import Blueprint, Exported, cache_key, library_versions
from hloflow.tasks.read.huggingface.tokenizer_files import text_assets
from hloflow.tasks.read.leftovers import account_for
from hloflow.tasks.reference.huggingface.reference import TransformersReference, peak_bytes
from hloflow.tasks.transform import lora
from hloflow.tasks.transform.screen import screened


def read(request: Request) -> Model:
    options = request.options
    source = locate(request.source, options)
    text, config = read_config(source.folder)
    refuse_loose_weights(source, options.leave_out)
    adapter = lora.Adapter(source.adapter, options.leave_out) if source.adapter else None
    outline = adapter.outline() if adapter else None
    # An adapter that puts a head of its own on an embedding model has no use for its pooling.
    own_head = outline and (outline.head or "").partition("For")[2]
    modules = None if own_head and source.modules != source.adapter else source.modules
    pipeline = sentence_modules.read_pipeline(modules) if modules else None
    # A plan can do without the weights, unless --checkpoint names other ones than the model's.
    optional = request.weightless and (not options.checkpoint or request.source == source.adapter)
    stored = read_weights(source.weights, optional=optional)
    if stored and modules and pipeline:
        stored |= sentence_modules.step_weights(modules, pipeline)
    blueprint = Blueprint(config, None if stored is None else specs_of(stored), outline, pipeline)
    exported = _export(request, source, blueprint)

    notes = [*exported.notes, *_account(exported, source, options.leave_out)]
    weights = _stored_weights(exported, stored or {}, options.weight_dtype)
    adapted = adapter.merge(weights, exported.targets) if adapter else {}
    if adapter:
        notes.append(f"A LoRA adapter is merged into {len(adapted)} weights of {source.weights}.")
    if adapter and adapter.left_out:
        notes.append(f"Left out of the adapter, as asked: {some(adapter.left_out)}.")
    weights |= adapted
    same = _repeats(exported.ties, weights, compare=not request.weightless)
    if untied := sorted(set(exported.ties) - set(same)):
        notes.append(
            f"The config ties {untied[0]} to {exported.ties[untied[0]]}, but their values "
            "differ, so both are kept, as transformers keeps them."
        )
    kept = dict.fromkeys(same.get(spec.name, spec.name) for spec in exported.weights)
    buffers = {
        each.spec.name: InlineTensor(
            each.spec.dtype, each.spec.static_shape or (), digests.digest(each.data), each.data
        )
        for each in exported.buffers
    }
    reference = TransformersReference(
        source=source,
        config=exported.config,
        pipeline=pipeline,
        leave_out=tuple(adapter.left_out if adapter else ()),
        dtype=exported.dtype,
        cast_to=options.weight_dtype,
        layers=tuple(layer.name for layer in exported.functions[FORWARD].layers),
        weights=tuple(name for name in kept if name not in adapted),
        buffers=tuple(buffers),
        versions=library_versions(),
        memory=peak_bytes(exported, stored or {}, adapted=bool(adapted)),
    )
    changed = exported.config != config
    assets = {CONFIG: json.dumps(exported.config, indent=2).encode() if changed else text}
    if modules and pipeline:
        assets |= sentence_modules.settings_files(modules)
    takes_text = any(spec.name.endswith(IDS) for spec in exported.functions[FORWARD].inputs)
    if takes_text and not request.weightless:
        generates = PREFILL in exported.functions
        carried, remarks = text_assets(source, config, request, needed=generates)
        assets |= carried
        notes += remarks
    return Model(
        kind=f"Hugging Face {config.get('model_type', 'model')}",
        functions={name: _function(exported, name, same) for name in exported.functions},
        weights={name: screened(weights[name], name) for name in kept} | buffers,
        reference=reference,
        buffers=frozenset(buffers),
        assets=assets,
        notes=tuple(notes),
    )


def _export(request: Request, source: Source, blueprint: Blueprint) -> Exported:
    key = cache_key(blueprint, request.options)
    # A model's own code can change while its config doesn't, so its export is never reused.
    reusable = not source.trust_remote_code
    if reusable and (cached := request.cache.get("exports", key)):
        return Exported.model_validate_json(cached)
    with uncollected():
        try:
            from hloflow.tasks.read.huggingface.export import export_checkpoint
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers"):
                raise
            raise missing_extra("torch", "Reading a Hugging Face checkpoint") from None
        exported = export_checkpoint(source, blueprint, request.options)
    if reusable:
        request.cache.put("exports", key, exported.model_dump_json().encode())
    return exported


def _account(exported: Exported, source: Source, patterns: list[str]) -> list[str]:
    return account_for(
        exported.spare,
        patterns,
        source.weights,
        user=f"its {exported.architecture}",
        advice=f"The weights may be of another model than the {CONFIG} in {source.folder} "
        "describes: check its architectures and its number of layers.",
        known=exported.spare,
    )


def _stored_weights(
    exported: Exported, stored: Mapping[str, LazyTensor], dtype: str | None
) -> dict[str, LazyTensor]:
    """Those that the functions read, and both sides of each tie. An adapter may bring the rest."""
    weights: dict[str, LazyTensor] = {
        spec.name: AbsentTensor(spec.dtype, spec.static_shape or ()) for spec in exported.weights
    }
    for name in (*weights, *exported.ties, *exported.ties.values()):
        if (key := exported.copies.get(name, name)) in stored:
            weights[name] = cast(stored[key], dtype, key)
    return weights


def _repeats(
    ties: Mapping[str, str], stored: Mapping[str, LazyTensor], *, compare: bool
) -> dict[str, str]:
    """The ties that hold. Their bytes are read only to `compare` two separate copies."""

    def equal(a: LazyTensor, b: LazyTensor) -> bool:
        if a == b or (a.dtype, a.shape) != (b.dtype, b.shape):
            return a == b
        return not compare or a.checksum() == b.checksum()

    pairs = ((key, owner) for key, owner in ties.items() if {key, owner} <= stored.keys())
    return {key: owner for key, owner in pairs if equal(stored[key], stored[owner])}


def _function(exported: Exported, name: str, same: Mapping[str, str]) -> Function:
    signature = exported.functions[name]
    arguments = tuple(
        each.model_copy(update={"name": same.get(each.name, each.name)})
        for each in signature.arguments
    )
    module = exported.modules[signature.module]
    return Function(**{**dict(signature), "module": module, "arguments": arguments})
