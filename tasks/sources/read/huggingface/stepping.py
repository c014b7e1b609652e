"""A causal language model called with a state that is plain tensors, going in and coming out."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from hloflow.spec.generation import IDS, MASK, POSITIONS
from hloflow.spec.wiring import State
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.layers import named_outputs
from hloflow.tasks.sources.calling.recurrence import empty_cache
from hloflow.tasks.sources.calling.transformers_model import (
    cache_argument,
    layer_kinds,
    right_padding_counted,
)
from hloflow.tasks.sources.read.huggingface.kv_cache import Layer, Position
from hloflow.tasks.sources.read.huggingface.masks import own_part, queries_at
from hloflow.tasks.sources.read.huggingface.mixers import Mixers


@dataclass
class Stepper:
    mixers: Mixers
    state: dict[str, State] = field(default_factory=dict)
    """What `prefill` found."""
    skips_padding: bool = False
    """Whether the model numbers only the real tokens."""
    claimed: int | None = None
    """See `Position`."""
    counts_right_padding: bool = False
    """Whether `prefill` does, as `forward` does. A sequential state needs the true counts."""

    @property
    def sequential(self) -> bool:
        return not all(each.by_token for each in self.state.values())

    def prefill(self, model: Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What `forward` gives, and then each layer's state."""
        layers = _layers(model, {}, None)
        live = torch.arange(inputs[MASK].shape[1]) < _ends(inputs[MASK])
        with right_padding_counted(model) if self.counts_right_padding else nullcontext():
            outputs, made = self._call(model, layers, inputs, {}, live)
        self.state = {each.name: each for each in made}
        return outputs | {each.name: tensor for each, tensor in made.items()}

    def decode(self, model: Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each sequence's tokens, from its slot on."""
        slots, mask, count = inputs[POSITIONS], inputs[MASK], inputs[IDS].shape[1]
        every, length = slots + torch.arange(count) if count > 1 else slots, mask.shape[1]
        live = every < _ends(mask)
        mask = mask * (torch.arange(length) <= (every[:, -1:] if count > 1 else slots))
        attends = any(each.slot_axis for each in self.state.values())
        given = {IDS: inputs[IDS], MASK: mask if attends else own_part(mask, slots, count)}
        if POSITIONS in inspect.signature(model.forward).parameters:
            given[POSITIONS] = every
            if self.skips_padding:
                counted = mask.cumsum(1).gather(1, every) if count > 1 else mask.sum(1, True)
                given[POSITIONS] = counted - 1
        counts = live.sum(1, keepdim=True)
        position = Position(slots, length, counts, self.sequential, self.claimed)
        layers = _layers(model, inputs, position)
        with queries_at(model, position, mask, count, layers):
            outputs, made = self._call(model, layers, given, inputs, live)
        return outputs | {each.name: tensor for each, tensor in made.items()}

    def _call(
        self,
        model: Module,
        layers: list[Layer],
        inputs: Mapping[str, Tensor],
        before: Mapping[str, Tensor],
        live: Tensor,
    ) -> tuple[dict[str, Tensor], dict[State, Tensor]]:
        cache = empty_cache(model)
        cache.layers, cache.layer_class_to_replicate = list(layers), None
        settings = {str(cache_argument(model)): cache, "use_cache": True, "return_dict": True}
        with self.mixers.looped(before, live) as recurrent:
            outputs = named_outputs(model(**inputs, **settings))
        made = {each: tensor for layer in layers for each, tensor in layer.made.items()}
        made |= {State(name=n, holds="recurrent", batch_axis=0): t for n, t in recurrent.items()}
        return outputs, dict(sorted(made.items(), key=lambda item: int(item[0].name.split(".")[1])))


def _layers(model: Module, given: Mapping[str, Tensor], position: Position | None) -> list[Layer]:
    layers: list[Layer] = []
    for _ in layer_kinds(model):
        Layer(layers, given, position)
    return layers


def _ends(mask: Tensor) -> Tensor:
    """For each sequence, the slot after its last real token."""
    return (mask * torch.arange(1, mask.shape[1] + 1)).amax(1, keepdim=True)
