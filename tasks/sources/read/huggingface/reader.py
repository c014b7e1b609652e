"""Reads a Hugging Face checkpoint. PyTorch is imported only if the export isn't cached."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hloflow.spec.dtypes import HALF_PRECISION
from hloflow.spec.errors import InputError, some
from hloflow.spec.generation import (
    AS_SAVED,
    FORWARD,
    IDS,
    SOURCE_FILES,
    TOKENS,
    TOOL_TEMPLATE,
    generates,
)
from hloflow.spec.wiring import StagedFunction, all_stages
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.checkpoints.wrappers import unwrapped, wrapper_notes
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor
from hloflow.storage.tensors.packed import packed_among
from hloflow.tasks.base.locate.model_folder import CONFIG, locate
from hloflow.tasks.base.model import Function, LeftOut, Model, ReadRequest, Transforms
from hloflow.tasks.base.origin import CheckpointOrigin, ModelProfile
from hloflow.tasks.base.process import progress
from hloflow.tasks.base.process.memory import uncollected
from hloflow.tasks.sources.read.huggingface import checkpoint, export_cache, sentence_modules
from hloflow.tasks.sources.read.huggingface.adapter import Adapter
from hloflow.tasks.sources.read.huggingface.export_cache import CheckpointExport, TraceInputs
from hloflow.tasks.sources.read.huggingface.quantised.table import (
    explain_spare,
    gathered,
    scheme_notes,
)
from hloflow.tasks.sources.read.huggingface.side_files import side_files
from hloflow.tasks.sources.read.huggingface.tokenizer_files import text_assets
from hloflow.tasks.sources.read.leftovers import OF_THE_MODEL, account_for

_NOT_COMPUTED_WITH = {
    *("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "id2label", "label2id"),
}


def read(request: ReadRequest) -> Model:
    return _OpenCheckpoint(request).exported()


def read_swapped(bundle: Bundle, own: Model, request: ReadRequest) -> Model:
    """Another checkpoint, for the bundle that was read as `own`. Its assets fill any gap."""
    reader = _OpenCheckpoint(replace(request, source=files.join(bundle.root, "assets")))
    folders, stored = reader.folders, reader.stored
    if request.options.no_validate:
        _require_same_config(reader.config, json.loads(own.assets[CONFIG]), folders.folder)
    functions = bundle.manifest.functions
    familiar = (
        stored and not packed_among(stored) and stored.keys() <= own.weights.keys() - own.buffers
    )
    if folders.adapter or folders.modules or not familiar:
        model = reader.exported()  # Only the model itself can say what other tensors are for.
        ours, theirs = ([s.name for s in f[FORWARD].outputs] for f in (functions, model.functions))
        if ours != theirs:
            raise InputError(
                f"the model in {folders.folder} gives {some(theirs)}, and the bundle {some(ours)}",
                "Convert the checkpoint itself.",
            )
        return model
    probes = (name for stage in all_stages(functions) for name in stage.makes if ":" in name)
    asked = request.options.weight_dtype
    largest = max(math.prod(tensor.shape) for tensor in stored.values())
    profile = ModelProfile(
        config=reader.config,
        dtype=bundle.manifest.validation.precision or "float32",
        layers=tuple(dict.fromkeys(probe.rpartition(":")[0] for probe in probes)),
        largest_parameter=largest,
        largest_whole=largest,
        kept={n: dtype for n in stored if asked and (dtype := own.weights[n].dtype) != asked},
    )
    buffers = {name: own.weights[name] for name in own.buffers}
    model = reader.model(profile, functions, stored, buffers, Transforms())
    replaced = (TOKENS, TOOL_TEMPLATE, AS_SAVED, *SOURCE_FILES)
    kept = {n: data for n, data in own.assets.items() if n.partition("/")[0] not in replaced}
    return replace(model, assets={**kept, **model.assets})


def _require_same_config(new: Mapping[str, Any], old: Mapping[str, Any], folder: str) -> None:
    names = sorted({*new, *old} - _NOT_COMPUTED_WITH)
    if differing := [name for name in names if new.get(name) != old.get(name)]:
        raise InputError(
            f"the {CONFIG} in {folder} differs from the bundle's in {some(differing)}",
            "Leave --no-validate out to see if that matters, or convert the checkpoint itself.",
        )


class _OpenCheckpoint:
    """A checkpoint's files, opened."""

    def __init__(self, request: ReadRequest) -> None:
        self._request, options = request, request.options
        self.folders = folders = locate(request.source, options)
        self._text, self.config, self._scheme = checkpoint.read_config(
            folders.folder, options.leave_out
        )
        checkpoint.refuse_loose_weights(folders, options.leave_out)
        self._adapter = Adapter(folders.adapter, options.leave_out) if folders.adapter else None
        self._outline = self._adapter.outline() if self._adapter else None
        # An adapter that puts a head of its own on an embedding model has no use for its pooling.
        own_head = self._outline and (self._outline.head or "").partition("For")[2]
        modules = None if own_head and folders.modules != folders.adapter else folders.modules
        self._pipeline = sentence_modules.read_pipeline(modules) if modules else None
        # A plan can do without the weights, unless --checkpoint names other ones than the model's.
        own = not options.checkpoint or request.source == folders.adapter
        held = checkpoint.read_weights(folders.weights, optional=request.weightless and own)
        self._absent, self._held = held is None, held or {}
        plain = unwrapped(self._held, folders.weights)
        self._scheme = self._scheme or checkpoint.scheme_beside(
            folders.folder, plain, options.leave_out
        )
        self.stored = gathered(self._scheme, plain, folders.weights)
        if self.stored and modules and self._pipeline:
            self.stored |= sentence_modules.step_weights(modules, self._pipeline)

    def exported(self) -> Model:
        """The model, with functions of its own."""
        export, stored, folders = self._export(), self.stored, self.folders
        copies, leave_out = export.adapted.copies, self._request.options.leave_out
        unknown = [name for name, kind in export.spare.items() if not kind]
        notes = account_for(
            export.spare,
            leave_out,
            folders.weights,
            user=f"its {export.architecture}",
            advice=f"The weights may be of another model than the {CONFIG} in {folders.folder} "
            "describes: check its architectures and its number of layers.",
            known=export.spare | explain_spare(unknown, stored, leave_out, folders.weights),
        )
        # Those that the functions read, and both sides of each tie. An adapter may bring the rest.
        weights: dict[str, LazyTensor] = dict(export.weights)
        for name in (*weights, *export.ties, *export.ties.values()):
            if (key := copies.get(name, name)) in stored:
                weights[name] = stored[key]
        for name, tensor in packed_among(weights).items():
            if copies.get(name, name) in export.profile.transposed:
                weights[name] = tensor.changed(tensor.packing.transposed())
        if self._scheme and self._absent:
            for name in weights.keys() & export.projections:
                weights[name] = self._scheme.planned(name, weights[name].shape) or weights[name]
        transforms = Transforms()
        if self._adapter:
            transforms = self._adapter.changes(weights, export.adapted)
            count = len({*transforms.replacements, *transforms.updates})
            notes.append(f"A LoRA adapter is merged into {count} weights of {folders.weights}.")
            if self._adapter.left_out:
                notes.append(f"Left out of the adapter, as asked: {some(self._adapter.left_out)}.")
        transforms = replace(
            transforms, ties=export.ties, compare_ties=not self._request.weightless
        )
        model = self.model(export.profile, export.functions, weights, export.buffers, transforms)
        notes = [*export.notes, *notes, *model.notes]
        left_out = self._left_out(export, weights)
        return replace(model, functions=export.functions, notes=tuple(notes), left_out=left_out)

    def _left_out(self, export: CheckpointExport, used: Mapping[str, LazyTensor]) -> LeftOut:
        parts = (name for name, kind in export.spare.items() if kind.endswith(OF_THE_MODEL))
        found = {name: self.stored[name] for name in parts if name in self.stored}
        found |= {n: t.as_type(export.profile.dtype) for n, t in packed_among(found).items()}
        if not (found and self._adapter):
            return LeftOut(found)
        return LeftOut(found, self._adapter.changes({**used, **found}, export.adapted))

    def model(
        self,
        profile: ModelProfile,
        functions: Mapping[str, Function | StagedFunction],
        weights: Mapping[str, LazyTensor],
        buffers: Mapping[str, LazyTensor],
        transforms: Transforms,
    ) -> Model:
        """All but the functions, which are the export's or a bundle's."""
        request, folders, changed = self._request, self.folders, profile.config != self.config
        assets = {CONFIG: json.dumps(profile.config, indent=2).encode() if changed else self._text}
        if folders.modules and self._pipeline:
            assets |= sentence_modules.settings_files(folders.modules)
        notes: list[str] = []
        takes_tokens = any(spec.name.endswith(IDS) for spec in functions[FORWARD].inputs)
        if takes_tokens and not request.weightless:
            carried, notes = text_assets(folders, self.config, request, needed=generates(functions))
            assets |= carried
        if not request.weightless:
            assets |= side_files(folders, self._pipeline, request.options.leave_out, takes_tokens)
        stored, names = self._held.values(), frozenset(weights)
        notes += wrapper_notes([*self._held]) or wrapper_notes(
            self._adapter.keys if self._adapter else ()
        )
        if self._scheme:
            notes += scheme_notes(self._scheme, self._held, profile.dtype)
        packed = {n: tensor.as_type(profile.dtype) for n, tensor in packed_among(weights).items()}
        origin = CheckpointOrigin(
            folders=folders,
            profile=profile,
            pipeline=self._pipeline,
            scheme=dict(self._scheme.settings) if self._scheme else None,
            packed={name: t.shape for name, t in packed_among(self.stored).items()},
            cast_to=request.options.weight_dtype,
            files=frozenset(tensor.file for tensor in stored if isinstance(tensor, RawTensor)),
            buffers=frozenset(buffers),
            adapted=frozenset((*transforms.replacements, *transforms.updates)),
            left_out=tuple(self._adapter.left_out if self._adapter else ()),
            versions=export_cache.library_versions(),
            allowed=tuple(request.options.allow),
        )
        halved = (key for key, dtype in profile.kept.items() if dtype in HALF_PRECISION)
        transforms = replace(transforms, rounded_in_use=names.intersection(halved))
        return Model(
            kind=f"Hugging Face {self.config.get('model_type', 'model')}",
            frontend="pytorch",
            functions={},
            weights={**weights, **packed, **buffers},
            origin=origin,
            transforms=replace(
                transforms,
                castable=names.difference(profile.kept),
                trained=names,
                names_tell_infinities=True,
            ),
            buffers=origin.buffers,
            assets=assets,
            notes=tuple(notes),
            left_out=LeftOut({}),
        )

    def _export(self) -> CheckpointExport:
        cache, options = self._request.cache, self._request.options
        specs = None if self._absent else checkpoint.specs_of(self.stored)
        packed = frozenset(packed_among(self.stored))
        linear = packed if self._scheme and self._scheme.always_linear else frozenset()
        config = self.config
        if self._scheme and self._absent and not (config.get("dtype") or config.get("torch_dtype")):
            config = config | {"dtype": "bfloat16"}  # gpt-oss names no type, and none ships in f32.
        trace_inputs = TraceInputs(config, specs, self._outline, self._pipeline, packed, linear)
        key = export_cache.cache_key(trace_inputs, options)
        # A model's own code can change while its config doesn't, so its export is never reused.
        reusable = not self.folders.trust_remote_code
        if reusable and (cached := cache.get("exports", key)):
            return CheckpointExport.model_validate_json(cached)
        progress.report("read", doing="importing PyTorch and building the model")
        with uncollected():
            from hloflow.tasks.sources.read.huggingface.export import export_checkpoint

            export = export_checkpoint(self.folders, trace_inputs, options)
        if reusable:
            cache.put("exports", key, export.model_dump_json().encode())
        return export
