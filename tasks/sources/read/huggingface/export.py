"""Exports a transformers model from its config and the types of its checkpoint's tensors."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.core_model_loading import build_glob_alternation
from transformers.pytorch_utils import Conv1D

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.spec.generation import FORWARD
from hloflow.spec.options import Options
from hloflow.spec.signature import TensorSpec
from hloflow.storage.tensors.lazy import AbsentTensor, InlineTensor
from hloflow.tasks.base.locate.model_folder import CONFIG, ModelFolders
from hloflow.tasks.base.model import shipped_type
from hloflow.tasks.base.origin import ModelProfile
from hloflow.tasks.sources.calling.arrays import Module, Tensor, to_numpy
from hloflow.tasks.sources.read.huggingface import expert_loops, experts, sentence_head
from hloflow.tasks.sources.read.huggingface.adapted import adapt, resized
from hloflow.tasks.sources.read.huggingface.architecture import (
    Fields,
    load_architecture,
    named_class,
    unusable_config,
)
from hloflow.tasks.sources.read.huggingface.checkpoint import specs_of
from hloflow.tasks.sources.read.huggingface.export_cache import CheckpointExport, TraceInputs
from hloflow.tasks.sources.read.huggingface.functions import export_functions
from hloflow.tasks.sources.read.huggingface.parameters import (
    CheckpointMatch,
    expected_checkpoint,
    held_by,
    never_rounded,
)
from hloflow.tasks.sources.read.huggingface.quantised.activations import scale_activations
from hloflow.tasks.sources.read.huggingface.sentence_modules import ENCODER
from hloflow.tasks.sources.read.huggingface.sizes import at_each_size
from hloflow.tasks.sources.read.huggingface.spare import explain
from hloflow.tasks.sources.read.leftovers import UNREACHED
from hloflow.tasks.sources.read.torch.exporter import Binding

_DENSE_EXPERTS = (
    "The executables compute only the experts that each token chose. Every expert is computed by "
    "the portable programs, and so by an export of them."
)


def export_checkpoint(
    source: ModelFolders, trace_inputs: TraceInputs, options: Options
) -> CheckpointExport:
    dtype, notes = _choose_dtype(trace_inputs, options)
    model, fields = _assemble(source, trace_inputs, dtype)
    checkpoint = dict(trace_inputs.checkpoint or expected_checkpoint(model))
    if trace_inputs.packed:
        plain = (spec for name, spec in checkpoint.items() if name not in trace_inputs.packed)
        scale_activations(model, {s.name: torch.empty(s.shape, device="meta") for s in plain})
    transposed = held_by(model, trace_inputs.linear, lambda owner: isinstance(owner, Conv1D))
    for name in trace_inputs.packed:
        shape = checkpoint[name].shape[:: -1 if name in transposed else 1]
        checkpoint[name] = TensorSpec(name=name, dtype=dtype, shape=shape)
    checkpoint, adapted = adapt(model, checkpoint, trace_inputs.adapter, source.weights)
    kept = never_rounded(model, checkpoint.keys() - trace_inputs.packed, options.weight_dtype)
    shipped = {
        name: spec.replace(
            dtype=shipped_type(spec.dtype, None if name in kept else options.weight_dtype)
        )
        for name, spec in checkpoint.items()
    }
    match = CheckpointMatch(model, shipped, source.weights)
    known = _explain_spare(source, trace_inputs, model, match, shipped)
    computed = _compute_buffers(model)
    state = model.state_dict()

    ties = match.ties()
    # transformers compares the two copies of a tied weight whole.
    whole = [_elements(shipped[key]) for key in ties]

    def bind(slots: Mapping[str, set[str]]) -> dict[str, Binding]:
        stored = [slot for slot in slots if slot not in computed]
        bindings = match.bind(stored)
        for slot in sorted(slots.keys() & computed):
            _require_filled(model, slot)
        for slot in stored:
            whole.append(_elements_held(state[slot], bindings[slot], slots[slot]))
            if state[slot].is_floating_point():
                _refuse_quantised(bindings[slot], source)
        bindings = {slot: match.stacked(slot) or own for slot, own in bindings.items()}
        return bindings | {name: Binding((spec,)) for name, spec in specs_of(computed).items()}

    functions, shortfall = at_each_size(lambda o: export_functions(model, o, dtype, bind), options)
    modules = list(dict.fromkeys(function.module for function in functions.values()))
    taken = (operand for function in functions.values() for operand in function.arguments)
    used = list(dict.fromkeys(name for a in taken if a.kind == "weight" for name in a.names))
    unused = sorted(set(shipped) - {*used, *ties, *ties.values()}.difference(computed))
    known |= {name: "buffers that the model computes" for name in unused if name in computed}
    unread = f"parts of {type(model).__name__} {UNREACHED}"
    spare = {n: known.get(n) or ("" if n in match.unexpected else unread) for n in unused}
    if experts.has_experts(model):
        notes.append(_DENSE_EXPERTS)
    return CheckpointExport(
        profile=ModelProfile(
            config=fields,
            dtype=dtype,
            layers=tuple(layer.name for layer in functions[FORWARD].layers),
            largest_parameter=max(tensor.numel() for tensor in state.values()),
            largest_whole=max(whole, default=0),
            transposed=tuple(sorted(transposed)),
            kept=kept,
        ),
        architecture=type(model).__name__,
        modules=tuple(modules),
        signatures={
            name: (replace(function, module=b""), modules.index(function.module))
            for name, function in functions.items()
        },
        weights={
            name: AbsentTensor(shipped[name].dtype, shipped[name].static_shape or ())
            for name in used
            if name not in computed
        },
        buffers={name: computed[name] for name in used if name in computed},
        spare=spare,
        adapted=adapted,
        ties=ties,
        projections=() if trace_inputs.checkpoint else _projections(model, shipped),
        notes=(*notes, *shortfall),
    )


def _projections(model: Module, checkpoint: Mapping[str, TensorSpec]) -> tuple[str, ...]:
    head = model.get_output_embeddings()

    def projects(owner: Module) -> bool:
        return owner is not head and (
            isinstance(owner, torch.nn.Linear | Conv1D) or experts.are_experts(owner)
        )

    matrices = (n for n, spec in checkpoint.items() if spec.shape[1:] and not n.endswith("bias"))
    return tuple(held_by(model, matrices, projects))


def _elements(spec: TensorSpec) -> int:
    return math.prod(spec.static_shape or ())


def _elements_held(parameter: Tensor, binding: Binding, readers: set[str]) -> int:
    """How much of a parameter the reference needs at once, if it can't go block by block."""
    stored = sum(map(_elements, binding.weights))
    if readers == {"expert_linear.default"}:
        return stored // len(parameter)
    by_rows = readers <= {"linear.default", "embedding.default"} and parameter.ndim == 2
    return 0 if by_rows and not binding.assemble else stored


def _choose_dtype(trace_inputs: TraceInputs, options: Options) -> tuple[str, list[str]]:
    """The type that the model computes in, and notes on it."""
    said = trace_inputs.config.get("dtype") or trace_inputs.config.get("torch_dtype")
    declared = str(said).removeprefix("torch.") if said else None
    stored: Counter[str] = Counter()
    for spec in (trace_inputs.checkpoint or {}).values():
        if spec.dtype in dtypes.CASTABLE and spec.name not in trace_inputs.packed:
            stored[spec.dtype] += _elements(spec)
    found = max(sorted(stored), key=stored.__getitem__) if stored else declared or "float32"
    dtype, notes = options.weight_dtype or found, []
    if not options.weight_dtype and declared not in (None, dtype):
        notes.append(f"The config says {declared} but the weights are {dtype}, which is used.")
    if not options.weight_dtype and len(stored) > 1:
        notes.append(
            f"The weights mix {' and '.join(sorted(stored))}. Each is stored as it is, and the "
            f"model computes in {dtype}, the commonest."
        )
    return dtype, notes


def _assemble(
    source: ModelFolders, trace_inputs: TraceInputs, dtype: str
) -> tuple[Module, dict[str, Any]]:
    """The model on the meta device, and a config that gives its class and its sizes."""
    adapter, fields = trace_inputs.adapter, dict(trace_inputs.config)
    head = ENCODER if trace_inputs.pipeline else adapter.head if adapter else None
    model = _build(source, fields, head, dtype)
    if adapter and (sized := resized(model, fields, adapter)) != fields:
        model, fields = _build(source, sized, head, dtype), sized
    if head:
        fields["architectures"] = [type(model).__name__]
    if trace_inputs.pipeline and source.modules:
        sentence_head.attach(model, trace_inputs.pipeline, source.modules)
    return model, fields


def _explain_spare(
    source: ModelFolders,
    trace_inputs: TraceInputs,
    model: Module,
    match: CheckpointMatch,
    shipped: Mapping[str, TensorSpec],
) -> dict[str, str]:
    """Where the class was a guess, only a tensor of its head can show the guess to be right."""
    names = trace_inputs.config.get("architectures")
    saved_as = type(model) if model.is_custom_code() else named_class(model.config)
    chosen = trace_inputs.pipeline or (trace_inputs.adapter and trace_inputs.adapter.head)
    doubted = not (saved_as or chosen or match.unexpected)
    if names and doubted and not all(map(match.holds, model.all_tied_weights_keys)):
        raise InputError(
            f"{source.folder} is a {names[0]}, which transformers doesn't have, and its weights "
            f"don't show that it is a {type(model).__name__}",
            f"Set architectures in its {CONFIG} to the class that computes what you want.",
        )
    return explain(model, {name: shipped[name] for name in match.unexpected}, saved_as)


def _build(source: ModelFolders, fields: Fields, head: str | None, dtype: str) -> Module:
    config, model_class = load_architecture(source, fields, head)
    try:
        with torch.device("meta"):
            model = model_class._from_config(
                config, dtype=getattr(torch, dtype), attn_implementation="eager"
            )
    except Exception as error:  # An invalid config can raise any exception.
        raise unusable_config(source, error) from error
    if experts.has_experts(model):
        model.set_experts_implementation(experts.DENSE)
    expert_loops.give_fixed_shapes(model)
    if kept := model._get_dtype_plan(getattr(torch, dtype)):
        pattern: re.Pattern[str] = build_glob_alternation(list(kept))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
    return model.eval()


def _compute_buffers(model: Module) -> dict[str, InlineTensor]:
    """Fill the buffers that no checkpoint holds, such as RoPE's frequencies.

    A float that the model's `_init_weights` doesn't fill stays NaN.
    """
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        unfilled = torch.nan if buffer.is_floating_point() else 0
        model.get_submodule(path)._buffers[leaf] = torch.full_like(buffer, unfilled, device="cpu")
    for module in model.modules():
        # Any module around a buffer may be the one that fills it.
        module._is_hf_initialized = not any(m._non_persistent_buffers_set for m in module.modules())
    model.initialize_weights()
    return {
        name: InlineTensor.of(to_numpy(buffer))
        for name, buffer in model.named_non_persistent_buffers(remove_duplicate=False)
    }


def _require_filled(model: Module, name: str) -> None:
    if (buffer := model.get_buffer(name)).numel() and buffer.isnan().all():
        raise InputError(
            f"{type(model).__name__} uses the buffer {name}, which no checkpoint holds and "
            "which transformers leaves unset when it loads one",
            "Compute that buffer in the model's _init_weights, or make it persistent and save it.",
        )


def _refuse_quantised(binding: Binding, source: ModelFolders) -> None:
    for spec in binding.weights:
        if spec.dtype not in dtypes.CASTABLE:
            raise InputError(
                f"{spec.name} in {source.weights} is {spec.dtype}: the checkpoint is quantised, "
                "and no scheme in its config accounts for that tensor",
                "Check that its quantization_config and its scales are all there.",
            )
