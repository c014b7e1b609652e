"""Which of a checkpoint's tensors an adapter changes, found against the model's own modules."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from hloflow.spec.signature import TensorSpec
from hloflow.tasks.sources.calling.arrays import Module, dtype_name
from hloflow.tasks.sources.read.huggingface.adapter import (
    Adapted,
    AdapterOutline,
    FusedTarget,
    unmergeable,
)
from hloflow.tasks.sources.read.huggingface.parameters import (
    CheckpointMatch,
    destinations,
    held_by,
    tied_groups,
)
from hloflow.tasks.sources.read.torch.exporter import spec_of
from hloflow.tasks.sources.read.torch.lowering.products import Joined


def resized(model: Module, fields: Mapping[str, Any], outline: AdapterOutline) -> dict[str, Any]:
    """The config with the adapter's numbers of labels and tokens, which PEFT doesn't record."""
    fields, state = dict(fields), model.state_dict(keep_vars=True)
    text = model.config.get_text_config()
    for name, slot, _ in destinations(model, outline.whole):
        held, shape = state.get(slot), outline.whole[name]
        if held is None or not shape or len(held) == shape[0] or held.shape[1:] != shape[1:]:
            continue
        if len(held) != getattr(text, "vocab_size", None):
            fields = {k: v for k, v in fields.items() if k not in ("id2label", "label2id")}
            fields["num_labels"] = shape[0]
        elif "text_config" in fields:
            fields["text_config"] = fields["text_config"] | {"vocab_size": shape[0]}
        else:
            fields["vocab_size"] = shape[0]
    return fields


def adapt(
    model: Module, base: Mapping[str, TensorSpec], outline: AdapterOutline | None, url: str
) -> tuple[dict[str, TensorSpec], Adapted]:
    """The checkpoint with the adapter in it. That may part tied weights, so each gets a key."""
    if outline is None:
        return dict(base), Adapted(copies={}, targets={}, fused={})
    match, groups, state = CheckpointMatch(model, base, url), tied_groups(model), model.state_dict()
    keys, checkpoint, copies = match.keys(), dict(base), {}
    wrapped = {
        name: _wrapped_parameter(model, name, outline.parameters) for name in outline.factored
    }
    fused = {n: _fused(model, match, slot, outline.folder) for n, slot in wrapped.items() if slot}
    names = (n for n in (*outline.whole, *outline.factored, *outline.tokens) if n not in fused)
    slots = {name: slot for name, slot, _ in destinations(model, names)}
    taken_whole = {slots[name] for name in outline.whole}
    targets = {name: tuple(target.places) for name, target in fused.items()}
    for name, slot in slots.items():
        if slot is None:
            raise unmergeable(outline.folder, f"it changes {name}, which the base model lacks")
        if slot not in keys and name in base and name not in outline.whole:
            targets[name] = (name,)  # One expert's, from before transformers fused them.
            continue
        if slot not in keys and (match.holds(slot) or slot not in taken_whole):
            cause = f"it changes {name}, which the base model doesn't store as one tensor"
            raise unmergeable(outline.folder, cause)
        for member in (m for m in groups[slot] if not match.holds(m) and m not in checkpoint):
            if member in keys:
                copies[member], spec = keys[member], base[keys[member]]
            else:
                spec = spec_of(member, state[member]).replace(dtype=dtype_name(model))
            checkpoint[member], keys[member] = spec.replace(name=member), member
        # PEFT loads a saved embedding into the tied parameter itself, and so changes them all.
        shared = name in outline.whole and name not in outline.copied
        members = [m for m in groups[slot] if m == slot or (shared and m not in taken_whole)]
        targets[name] = tuple(keys[member] for member in members)
        for key in targets[name] if name in outline.whole else ():
            if outline.whole[name] != (needed := tuple(state[slot].shape)):
                cause = f"its {name} is {outline.whole[name]}, not {needed}"
                raise unmergeable(outline.folder, cause)
            checkpoint[key] = checkpoint[key].replace(shape=needed)
    tokens = {}
    own_tokens, embedding = {slots[n] for n in outline.tokens}, _input_embedding(model)
    for name, slot in slots.items():
        if slot and name in outline.tokens:
            # PEFT gives the input embedding's tokens to the weights that are tied to it.
            tied = groups[slot] if slot == embedding else []
            tokens[name] = (keys[slot], *(keys[m] for m in tied if m not in own_tokens))
    turned = held_by(model, outline.factored, lambda m: isinstance(m, Conv1D | torch.nn.Embedding))
    return checkpoint, Adapted(
        copies=copies, targets=targets, fused=fused, by_columns=tuple(turned), tokens=tokens
    )


def _input_embedding(model: Module) -> str | None:
    with suppress(NotImplementedError):
        embedding = model.get_input_embeddings()
        return next((f"{n}.weight" for n, m in model.named_modules() if m is embedding), None)
    return None


def _wrapped_parameter(model: Module, name: str, patterns: Collection[str]) -> str | None:
    """The parameter of `target_parameters` that the factors of this name belong to, if any.

    PEFT wraps a module once for each such parameter, so the first has the most `base_layer`s.
    """
    wrapped = name.removesuffix(".weight")
    path = wrapped.replace(".base_layer", "")
    owner = dict(model.named_modules()).get(path) if patterns else None
    own = [f"{path}.{leaf}" for leaf, _ in owner.named_parameters(recurse=False)] if owner else []
    taken = [slot for slot in own if any(f".{slot}".endswith(f".{each}") for each in patterns)]
    depth = wrapped.count(".base_layer")
    return taken[-1 - depth] if depth < len(taken) else None


def _fused(model: Module, match: CheckpointMatch, slot: str, folder: str) -> FusedTarget:
    binding, shape = match.bind([slot])[slot], tuple(model.get_parameter(slot).shape)
    places: dict[str, tuple[int, int] | None] = {binding.weights[0].name: None}
    if binding.assemble:
        try:
            places = dict(_places(binding.assemble(*binding.weights), shape[0]))
        except (AttributeError, TypeError):  # Loading does more to them than to join them.
            raise unmergeable(folder, f"the checkpoint stores {slot} in another layout") from None
    owner = model.get_submodule(slot.rpartition(".")[0])
    transposed = len(shape) == 3 and getattr(owner, "is_transposed", False)
    return FusedTarget(parameter=slot, shape=shape, transposed=transposed, places=places)


def _places(joined: Joined, experts: int) -> Iterator[tuple[str, tuple[int, int]]]:
    for expert in range(experts):
        own, first = joined.row(expert), 0
        one_below_another = isinstance(own, Joined) and not own.axis and not own.stacked
        for spec in own.parts if one_below_another else [own]:
            yield spec.name, (expert, first)
            first += spec.shape[0]
