"""A weight with its adapter in it, as PEFT's own layer merges it a block of rows at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from peft.tuners.lora import Embedding, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer

from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.reference.huggingface.deferred import blocks, rows, stored, whole

NAME = "default"
"""PEFT's name for a model's only adapter."""

Own = Mapping[str, Tensor]
"""The adapter's tensors for one layer, by their names in it."""


def merged(layer: Module, own: Own, base: Tensor) -> Tensor:
    """`layer` is on the meta device. The sum is taken in f64, and rounded to the type of `base`."""
    if isinstance(layer, TrainableTokensLayer):
        read = partial(_with_tokens, layer, own, base)
    elif isinstance(layer, ParamWrapper) and base.ndim == 3:
        read = partial(_with_experts, layer, own, base)
    elif layer.use_dora[NAME] and _outputs_are_columns(layer):
        lengths = cache(partial(_column_lengths, layer, own, base))
        read = partial(_with_whole_columns, layer, own, base, lengths)
    else:
        read = partial(_with_factors, layer, own, base)
    return stored(base.shape, base.dtype, lambda *span: read(*span).float().to(base.dtype))


def _outputs_are_columns(layer: Module) -> bool:
    return isinstance(layer, Embedding) or bool(getattr(layer, "fan_in_fan_out", False))


def _filled(layer: Module, tensors: Own) -> Module:
    layer = copy.deepcopy(layer)
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        layer.get_submodule(path)._parameters[leaf] = torch.nn.Parameter(tensor, False)
    return layer


def _band(layer: Module, own: Own, base: Tensor, start: int, stop: int) -> tuple[Module, Tensor]:
    """The layer as if its weight had only these rows, and that weight."""
    tensors = {name: whole(tensor) for name, tensor in own.items()}
    for name, tensor in tensors.items():
        is_a = name.startswith(("lora_A", "lora_embedding_A"))
        if is_a == _outputs_are_columns(layer):
            tensors[name] = tensor[:, start:stop] if is_a else _outputs(tensor, base, start, stop)
    layer = _filled(layer, {name: tensor.double() for name, tensor in tensors.items()})
    weight = torch.nn.Parameter(rows(base, start, stop).to(torch.float64, copy=True), False)
    setattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"), weight)
    return layer, weight


def _outputs(tensor: Tensor, base: Tensor, start: int, stop: int) -> Tensor:
    """A convolution's magnitudes have the outputs on their second axis."""
    return tensor[start:stop] if len(tensor) == len(base) else tensor[:, start:stop]


def _with_factors(layer: Module, own: Own, base: Tensor, start: int, stop: int) -> Tensor:
    layer, weight = _band(layer, own, base, start, stop)
    layer.merge()
    return weight.data


def _band_lengths(layer: Module, own: Own, base: Tensor, start: int, stop: int) -> Tensor:
    layer, weight = _band(layer, own, base, start, stop)
    return (weight + layer.get_delta_weight(NAME)).norm(dim=0)


def _column_lengths(layer: Module, own: Own, base: Tensor) -> Tensor:
    spans = ((place.start, place.stop) for place, _ in blocks(base))
    return torch.stack([_band_lengths(layer, own, base, *span) for span in spans]).norm(dim=0)


def _with_whole_columns(
    layer: Module, own: Own, base: Tensor, lengths: Callable[[], Tensor], start: int, stop: int
) -> Tensor:
    """DoRA gives each column of the band the whole magnitude, of which only a share is its own."""
    share = _band_lengths(layer, own, base, start, stop) / lengths()
    return torch.where(share == 0, 0, _with_factors(layer, own, base, start, stop) * share)


def _with_experts(layer: Module, own: Own, base: Tensor, start: int, stop: int) -> Tensor:
    layer = _filled(layer, {name: whole(tensor).float() for name, tensor in own.items()})
    left, right, scale = layer.get_delta_factors(NAME)
    weight = torch.stack([whole(base[expert]) for expert in range(start, stop)]).double()
    return weight.baddbmm_(left[start:stop].double(), right[start:stop].double(), alpha=scale)


def _with_tokens(layer: Module, own: Own, base: Tensor, start: int, stop: int) -> Tensor:
    [(name, trained)] = own.items()
    tokens = layer.token_indices[NAME]
    here = [place for place, token in enumerate(tokens) if start <= token < stop]
    if not here:
        return rows(base, start, stop)
    layer = _filled(layer, {name: whole(trained)[here]})
    layer.token_indices = {NAME: [tokens[place] - start for place in here]}
    layer.base_layer.weight = torch.nn.Parameter(rows(base, start, stop), False)
    return layer.get_merged_weights([NAME])
