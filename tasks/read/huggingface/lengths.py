"""Which axes of a text model's outputs follow its inputs' lengths, for padding short inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hloflow.spec.generation import IDS, LOGITS, MASK
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Length
from hloflow.tasks.read.huggingface.inputs import DECODER_IDS, TOKEN_GROUPS, call_settings
from hloflow.tasks.read.huggingface.sentence_modules import EMBEDDING
from hloflow.tasks.read.torch.layers import Module, named_outputs


def rope_switch(model: Module) -> int | None:
    """The length past which LongRoPE gives every position, early ones too, other frequencies."""
    settings = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for each in (settings, *settings.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None


def measure(
    model: Module, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[Length, ...]:
    """Nothing where padding on the right could change the result."""
    shapes = {spec.name: spec.static_shape or () for spec in inputs}
    groups = [[name for name in group if name in shapes] for group in TOKEN_GROUPS]
    # A decoder is causal, so what follows its tokens can't reach them; an encoder needs its mask.
    groups = [group for group in groups if MASK in group or DECODER_IDS in group]
    groups = [group for group in groups if len({shapes[name] for name in group}) == 1]
    longest = max((shapes[group[0]][-1] for group in groups), default=0)
    if not groups or longest > (rope_switch(model) or longest):
        return ()
    # XLNet's and XLM's classifiers may summarise by position, whatever the mask says.
    summaries = (getattr(module, "summary_type", "first") for module in model.modules())
    if any(summary != "first" for summary in summaries):
        return ()
    if len(groups) == 1 and [(s.name, s.shape[:-1]) for s in outputs] == [
        (LOGITS, shapes[groups[0][0]])
    ]:
        axes: list[dict[str, tuple[int, ...]]] | None = [{LOGITS: (1,)}]
    else:
        axes = _axes_that_shrink(model, inputs, outputs, groups)
    if axes is None:
        return ()
    text = model.config.get_text_config()
    token = getattr(text, "pad_token_id", None)
    if not isinstance(token, int) or not 0 <= token < getattr(text, "vocab_size", 0):
        # A classifier finds the last real token by the padding token, and not by the mask.
        pooled = (spec.name for spec in outputs if not any(spec.name in found for found in axes))
        if any(name != EMBEDDING for name in pooled):
            return ()
        token = 0
    return tuple(
        Length(inputs={name: token if name.endswith(IDS) else 0 for name in group}, outputs=found)
        for group, found in zip(groups, axes, strict=True)
    )


def _axes_that_shrink(
    model: Module,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    groups: Sequence[Sequence[str]],
) -> list[dict[str, tuple[int, ...]]] | None:
    """By a call on shapes alone, with group `n` shorter by `n + 1`: sizes can coincide."""
    cuts = {name: cut for cut, group in enumerate(groups, 1) for name in group}
    stand_ins = (getattr(tensor, "fake_mode", None) for tensor in model.parameters())
    mode = next(filter(None, stand_ins), None) or FakeTensorMode(allow_non_fake_inputs=True)
    try:
        with mode, torch.no_grad():
            given = {}
            for spec in inputs:
                *rest, last = spec.static_shape or ()
                shape = (*rest, last - cuts.get(spec.name, 0))
                given[spec.name] = torch.zeros(shape, dtype=getattr(torch, spec.dtype))
            shorter = named_outputs(model(**given, **call_settings(model)))
    except Exception:  # A model that takes only its own length may refuse in any way.
        return None
    axes: list[dict[str, tuple[int, ...]]] = [{} for _ in groups]
    for spec in outputs:
        sizes = zip(spec.static_shape or (), shorter[spec.name].shape, strict=False)
        for axis, (full, short) in enumerate(sizes):
            if not 0 <= (cut := full - short) <= len(groups):
                return None
            if cut:
                leader = next(each for each in inputs if each.name == groups[cut - 1][0])
                if full != leader.shape[-1]:
                    return None
                axes[cut - 1][spec.name] = (*axes[cut - 1].get(spec.name, ()), axis)
    return axes
