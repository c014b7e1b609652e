"""Reads a Hugging Face checkpoint. PyTorch is imported only if the export isn't cached."""

from __future__ import annotations

from collections.abc import Mapping

from hloflow.spec import digests
from hloflow.spec.errors import missing_extra
from hloflow.spec.generation import FORWARD, IDS
from hloflow.spec.signature import TensorSpec
from hloflow.storage import files
from hloflow.storage.tensors import AbsentTensor, InlineTensor, LazyTensor, cast
from hloflow.tasks.memory import uncollected
from hloflow.tasks.read.model import Function, Model, Request
from hloflow.tasks.read.pytorch import lora
from hloflow.tasks.read.pytorch.exported import Exported, cache_key, library_versions
from hloflow.tasks.read.pytorch.reference import TransformersReference, peak_bytes
from hloflow.tasks.read.pytorch.source import CONFIG, Source, read_config, read_weights
from hloflow.tasks.read.pytorch.tokenizer_files import text_assets


def read(request: Request) -> Model:
    options = request.options
    source = _locate(request)
    text, config = read_config(source.folder)
    stored = read_weights(source.weights, optional=request.weightless and not options.checkpoint)
    exported = _export(request, source, text, stored)
    notes = list(exported.notes)
    weights: dict[str, LazyTensor] = {}
    same: dict[str, str] = {}
    if stored is None:
        weights = {s.name: AbsentTensor(s.dtype, s.static_shape or ()) for s in exported.weights}
    else:
        same = _repeats(exported.ties, stored, compare=not request.weightless)
        for name in (same.get(spec.name, spec.name) for spec in exported.weights):
            weights[name] = cast(stored[name], options.weight_dtype, name)
        if not request.weightless and (untied := sorted(set(exported.ties) - set(same))):
            notes.append(
                f"The config ties {untied[0]} to {exported.ties[untied[0]]}, but their values "
                "differ, so both are kept, as transformers keeps them."
            )
    adapted: dict[str, LazyTensor] = {}
    if source.adapter:
        keys = {slot: same.get(key, key) for slot, key in exported.keys.items()}
        adapted = lora.merge(source.adapter, weights, keys)
        notes.append(f"A LoRA adapter is merged into {len(adapted)} weights of {source.folder}.")
    buffers = {
        each.spec.name: InlineTensor(
            each.spec.dtype, each.spec.static_shape or (), digests.digest(each.data), each.data
        )
        for each in exported.buffers
    }
    reference = TransformersReference(
        source=source,
        dtype=exported.dtype,
        cast_to=options.weight_dtype,
        layers=tuple(layer.name for layer in exported.functions[FORWARD].layers),
        weights=tuple(name for name in weights if name not in adapted),
        buffers=tuple(buffers),
        versions=library_versions(),
        memory=peak_bytes(exported, stored or {}, adapted=bool(adapted)),
    )
    assets = {CONFIG: text}
    if not request.weightless and any(
        s.name.endswith(IDS) for s in exported.functions[FORWARD].inputs
    ):
        folders = filter(None, (source.adapter, source.folder, source.weights))
        carried, remarks = text_assets(list(folders), text, request.cache)
        assets |= carried
        notes += remarks
    return Model(
        kind=f"Hugging Face {config.get('model_type', 'model')}",
        functions={name: _function(exported, name, same) for name in exported.functions},
        weights=weights | adapted | buffers,
        reference=reference,
        buffers=frozenset(buffers),
        assets=assets,
        notes=tuple(notes),
    )


def _locate(request: Request) -> Source:
    """An adapter may be the source, which then names its base model, or the `checkpoint`."""
    folder, adapter = request.source, None
    weights = request.options.checkpoint and files.absolute(request.options.checkpoint)
    if lora.is_adapter(folder):
        # With --checkpoint naming a whole model, the base that the adapter records isn't needed.
        whole = weights if weights and files.stat(files.join(weights, CONFIG)) else None
        adapter, folder = folder, whole or lora.base_model(folder)
    elif weights and lora.is_adapter(weights):
        adapter, weights = weights, None
    return Source(folder, weights or folder, adapter, request.options.trust_remote_code)


def _export(
    request: Request, source: Source, config: bytes, stored: Mapping[str, LazyTensor] | None
) -> Exported:
    checkpoint = None
    if stored is not None:
        checkpoint = {
            name: TensorSpec(name=name, dtype=tensor.dtype, shape=tensor.shape)
            for name, tensor in stored.items()
        }
    key = cache_key(config, checkpoint, request.options)
    # A model's own code can change while its config doesn't, so its export is never reused.
    reusable = not source.trust_remote_code
    if reusable and (cached := request.cache.get("exports", key)):
        return Exported.model_validate_json(cached)
    with uncollected():
        try:
            from hloflow.tasks.read.pytorch.hugging_face import export_checkpoint
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers"):
                raise
            raise missing_extra("torch", "Reading a Hugging Face checkpoint") from None
        exported = export_checkpoint(source, checkpoint, request.options)
    if reusable:
        request.cache.put("exports", key, exported.model_dump_json().encode())
    return exported


def _repeats(
    ties: Mapping[str, str], stored: Mapping[str, LazyTensor], *, compare: bool
) -> dict[str, str]:
    """The ties that hold. Their bytes are read only to `compare` two separate copies."""

    def equal(a: LazyTensor, b: LazyTensor) -> bool:
        if a == b or (a.dtype, a.shape) != (b.dtype, b.shape):
            return a == b
        return not compare or a.checksum() == b.checksum()

    return {key: owner for key, owner in ties.items() if equal(stored[key], stored[owner])}


def _function(exported: Exported, name: str, same: Mapping[str, str]) -> Function:
    signature = exported.functions[name]
    arguments = tuple(
        each.model_copy(update={"name": same.get(each.name, each.name)})
        for each in signature.arguments
    )
    module = exported.modules[signature.module]
    return Function(**{**dict(signature), "module": module, "arguments": arguments})
