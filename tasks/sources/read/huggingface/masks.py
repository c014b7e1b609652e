"""transformers' masks, for sequences whose tokens each start at a slot of their own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function

from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.transformers_model import COUNTS, code_with, ones_after_text
from hloflow.tasks.sources.read.huggingface.chunks import ring_for
from hloflow.tasks.sources.read.huggingface.kv_cache import Layer, Position


class RingError(NotImplementedError):
    """The model's attention doesn't go by a mask with its window, so a ring would change it."""


def own_part(mask: Tensor, slots: Tensor, count: int) -> Tensor:
    """The mask of a call's own tokens."""
    return pad(mask, (0, count)).gather(1, slots + torch.arange(count))


@contextmanager
def queries_at(
    model: Module, position: Position, mask: Tensor, count: int, layers: Sequence[Layer]
) -> Iterator[None]:
    """Have every kind of mask take each sequence's `count` queries to start at its own slot."""
    eager, length, rings = ALL_MASK_ATTENTION_FUNCTIONS["eager"], mask.shape[1], list[int]()
    slots = position.slots

    def attention(*, mask_function: Any = causal_mask_function, **given: Any) -> Tensor:
        def moved(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask_function(batch, head, query + slots[:, 0][batch], key)

        def in_ring(batch: Tensor, head: Tensor, query: Tensor, place: Tensor) -> Tensor:
            last = slots[:, 0][batch] + (count - 1)
            key = last - (last - place) % size
            inside = key.clamp(0, length - 1)
            return moved(batch, head, query, inside) & (key == inside) & (mask[batch, inside] > 0)

        given["q_offset"] = 0
        if given.get("attention_mask") is not None:  # GIT puts places for an image in front.
            given["attention_mask"] = given["attention_mask"][:, -length:]
        if (size := given["kv_length"]) not in {layer.ring for layer in layers}:
            return eager(mask_function=moved, **given)
        if ring_for(given.get("local_size") or length) <= size:
            rings.append(size)
        return eager(mask_function=in_ring, **given | {"attention_mask": None})

    def recurrent(*_: Any, **__: Any) -> Tensor | None:
        return own_part(mask, slots, count) if count > 1 else None

    def compression(*_: Any, **__: Any) -> Tensor:
        """The real tokens before each position, up to the last query's end.

        A model may expect one count more than it has slots, and no padding on the right. Only a
        sequential state, whose chunks may overhang, needs them otherwise.
        """
        reach = length + count - 1 if position.may_overhang else length
        real = mask if position.may_overhang else ones_after_text(mask)
        positions = torch.arange(-reach, 1) + slots + count
        counted = pad(real.cumsum(1), (1, 0)).gather(1, positions.clamp(0, length))
        by_row.counts.append(counts := torch.where(positions < 0, positions, counted))
        return counts

    ours = {"create_recurrent_attention_mask": recurrent, COUNTS: compression}
    with ExitStack() as undo, _Positions(count) as by_row:
        for name, function in ours.items():
            for code in code_with(model, name):
                undo.enter_context(swapped(code, **{name: function}))
        ALL_MASK_ATTENTION_FUNCTIONS["eager"] = attention
        undo.callback(ALL_MASK_ATTENTION_FUNCTIONS.__delitem__, "eager")
        yield
    if len(rings) != sum(layer.sizes_asked for layer in layers) or (
        not rings and any(layer.ring for layer in layers)
    ):
        raise RingError


class _Positions(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Mends two uses of a position that hold only if it is a number, and the same for a batch.

    One is a range from the cache's length. The other is an indexer that reads its counts' first
    column from the first sequence alone.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self.counts: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.arange and len(args) == 2 and all(map(torch.is_tensor, args)):
            return args[0] + torch.arange(self._tokens, **(kwargs or {}))
        if func is torch.atleast_2d and any(args[0] is each for each in self.counts):
            return args[0]
        indexed = func is torch.Tensor.__getitem__ and any(args[0] is each for each in self.counts)
        if indexed and args[1] == (0, 0):
            return args[0][:, :1, None]
        return func(*args, **(kwargs or {}))
