"""The model and the checkpoint that result from loading an adapter, in names and shapes alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hloflow.spec.signature import TensorSpec
from hloflow.tasks.read.huggingface.adapter import AdapterOutline, unmergeable
from hloflow.tasks.read.huggingface.parameters import CheckpointMatch, parameters_named, tied_groups
from hloflow.tasks.read.torch.layers import Module


def resized(model: Module, fields: Mapping[str, Any], outline: AdapterOutline) -> dict[str, Any]:
    """The config with the adapter's numbers of labels and tokens, which PEFT doesn't record."""
    fields, state = dict(fields), model.state_dict(keep_vars=True)
    text = model.config.get_text_config()
    for name, slot in parameters_named(model, outline.whole).items():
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
    model: Module, base: Mapping[str, TensorSpec], outline: AdapterOutline, url: str
) -> tuple[dict[str, TensorSpec], dict[str, str], dict[str, tuple[str, ...]]]:
    """The checkpoint with the adapter in it, and `CheckpointExport`'s `copies` and `targets`.

    An adapter may change one of two tied weights, so each of them gets a key of its own.
    """
    match, groups, state = CheckpointMatch(model, base, url), tied_groups(model), model.state_dict()
    keys, checkpoint, copies = match.keys(), dict(base), {}
    slots = parameters_named(model, (*outline.whole, *outline.factored))
    taken_whole = {slots[name] for name in outline.whole}
    targets = {}
    for name, slot in slots.items():
        if slot is None:
            raise unmergeable(outline.folder, f"it changes {name}, which the base model lacks")
        if slot not in keys and (match.holds(slot) or slot not in taken_whole):
            cause = f"it changes {name}, which the base model doesn't store as one tensor"
            raise unmergeable(outline.folder, cause)
        for member in (m for m in groups[slot] if not match.holds(m) and m not in checkpoint):
            if member in keys:
                copies[member], spec = keys[member], base[keys[member]]
            else:
                dtype = str(model.dtype).removeprefix("torch.")
                spec = TensorSpec(name=member, dtype=dtype, shape=tuple(state[member].shape))
            checkpoint[member], keys[member] = spec.model_copy(update={"name": member}), member
        # PEFT loads a saved embedding into the tied parameter itself, and so changes them all.
        shared = name in outline.whole and name not in outline.copied
        members = [m for m in groups[slot] if m == slot or (shared and m not in taken_whole)]
        targets[name] = tuple(keys[member] for member in members)
        for key in targets[name] if name in outline.whole else ():
            if outline.whole[name] != (needed := tuple(state[slot].shape)):
                cause = f"its {name} is {outline.whole[name]}, not {needed}"
                raise unmergeable(outline.folder, cause)
            checkpoint[key] = checkpoint[key].model_copy(update={"shape": needed})
    return checkpoint, copies, targets
