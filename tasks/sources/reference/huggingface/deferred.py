"""A tensor that is read only when an op needs its values, and then only the rows that it needs.

`from_pretrained` would otherwise copy the whole model into memory whenever it casts weights or
stacks experts. These tensors record such ops, and run them when their values are needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hloflow.spec import digests
from hloflow.tasks.sources.calling.arrays import HALVES, Tensor, to_numpy
from hloflow.tasks.sources.reference.memory import BLOCK_ELEMENTS

aten = torch.ops.aten
_SAME = (aten.detach.default, aten.alias.default, aten.clone.default)
_CAST, _STACK, _CAT = aten._to_copy.default, aten.stack.default, aten.cat.default

Rows = Callable[[int, int], Tensor]
"""Gives `tensor[start:stop]`, and a 0-d tensor whole. It may be valid only until the next call."""


@dataclass(frozen=True)
class _Application:
    """An op that hasn't been run, with its arguments."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def dim(self) -> int:
        """The axis of a stack or concatenation."""
        rank = self.args[0][0].ndim + (self.op is _STACK)
        return int((self.args[1] if len(self.args) > 1 else 0) % rank)


class Deferred(torch.Tensor):  # type: ignore[misc]
    """Either a stored tensor, or a cast, view or joining of other deferred tensors."""

    origin: Rows | _Application

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(like: Tensor, origin: Rows | _Application) -> Deferred:
        made: Deferred = torch.Tensor._make_wrapper_subclass(
            Deferred, like.shape, strides=like.stride(), dtype=like.dtype, device="cpu"
        )
        made.origin = origin
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable and isinstance(args[0], Deferred):
            return args[0]  # Only initialisation writes to a weight, and the checkpoint wins.
        if op is aten.select.int and args[1] == 0 and (part := _part(args[0], args[2])) is not None:
            return Deferred.of(_blank(part), _Application(aten.alias.default, (part,), {}))
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        movement = op.is_view or op in (*_SAME, _CAST, _STACK, _CAT, aten._unsafe_view.default)
        if movement and all(isinstance(each, Deferred) for each in tensors):
            options = {key: value for key, value in kwargs.items() if key != "device"}
            like = op(*tree_map_only(Deferred, _blank, args), **options)
            if isinstance(like, torch.Tensor):
                return Deferred.of(like, _Application(op, args, options))
            return [_piece(each, op, args, index) for index, each in enumerate(like)]
        args, kwargs = tree_map_only(Deferred, whole, (args, kwargs))
        return op(*args, **kwargs)


def stored(shape: Any, dtype: Any, read: Rows) -> Deferred:
    return Deferred.of(torch.empty(shape, dtype=dtype, device="meta"), read)


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _piece(like: Tensor, op: Any, args: Any, index: int) -> Deferred:
    return Deferred.of(like, _Application(lambda *values: op(*values)[index], args, {}))


def _part(tensor: Deferred, index: int) -> Tensor | None:
    """`tensor[index]` in terms of stored tensors, so that one expert is read and not all."""
    step = tensor.origin
    if not isinstance(step, _Application):
        index %= len(tensor)
        if tensor.ndim < 3:
            return None
        return stored(tensor.shape[1:], tensor.dtype, lambda a, b: step(index, index + 1)[0, a:b])
    if step.op in (*_SAME, _CAST):
        return step.args[0][index].to(tensor.dtype)
    if step.op is _STACK and step.dim == 0:
        return step.args[0][index]
    if step.op in (_STACK, _CAT) and step.dim:
        return step.op([each[index] for each in step.args[0]], step.dim - 1)
    return None


def _reads_by_rows(tensor: Deferred) -> bool:
    step = tensor.origin
    if not isinstance(step, _Application):
        return True
    if step.op is _CAT and step.dim == 0:
        return all(_reads_by_rows(each) for each in step.args[0])
    return step.op in (*_SAME, _CAST) and _reads_by_rows(step.args[0])


def rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """`tensor[start:stop]`, perhaps in a narrower type that holds the same values.

    It may be valid only until more rows are read.
    """
    if not isinstance(tensor, Deferred):
        return tensor[start:stop] if tensor.ndim else tensor
    step = tensor.origin
    if not isinstance(step, _Application):
        return step(start, stop)
    if step.op in (*_SAME, _CAST):
        inner = rows(step.args[0], start, stop)
        exact = inner.dtype in HALVES and tensor.dtype == torch.float32
        return inner if exact else inner.to(tensor.dtype)
    if step.op is not _CAT or step.dim:
        return rows(whole(tensor), start, stop)
    spans = []
    for each in step.args[0]:
        if start < len(each) and stop > 0:
            spans.append((each, max(start, 0), min(stop, len(each))))
        start, stop = start - len(each), stop - len(each)
    if len(spans) == 1:
        return rows(*spans[0])
    return torch.cat([rows(*span).to(tensor.dtype, copy=True) for span in spans])


def blocks(tensor: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A tensor's rows, a bounded number at a time, each with its place."""
    if isinstance(tensor, Deferred) and not _reads_by_rows(tensor):
        tensor = whole(tensor)
    count = len(tensor) if tensor.ndim else 1
    height = max(BLOCK_ELEMENTS // max(math.prod(tensor.shape[1:]), 1), 1)
    for start in range(0, count, height):
        stop = min(start + height, count)
        yield slice(start, stop), rows(tensor, start, stop)


def whole(tensor: Deferred) -> Tensor:
    """The values, in memory of their own."""
    step = tensor.origin
    if isinstance(step, _Application) and not _reads_by_rows(tensor):
        return step.op(*tree_map_only(Deferred, whole, step.args), **step.kwargs)
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    for place, block in blocks(tensor):
        (result[place] if tensor.ndim else result).copy_(block)
    return result


def as_stored(tensor: Tensor) -> Tensor:
    """The tensor before any cast that loading gave it."""
    step = tensor.origin if isinstance(tensor, Deferred) else None
    if isinstance(step, _Application) and step.op in (*_SAME, _CAST):
        return as_stored(step.args[0])
    return tensor


def made_from(tensor: Tensor) -> list[int]:
    """The identities of the stored tensors that loading has made this one from, in order."""
    step = tensor.origin if isinstance(tensor, Deferred) else None
    if not isinstance(step, _Application):
        return [id(step)] if step else []
    return [each for argument in tree_leaves(step.args) for each in made_from(argument)]


def widened(tensor: Tensor) -> Tensor:
    """The tensor as it would be had its stored parts been loaded in f32."""
    step = tensor.origin if isinstance(tensor, Deferred) else None
    if not isinstance(step, _Application):
        return tensor.float() if tensor.dtype in HALVES else tensor
    args = tree_map_only(Deferred, widened, step.args)
    if step.op is _CAST and tensor.dtype in HALVES:
        return args[0].float()
    return step.op(*args, **step.kwargs)


def checksum(tensor: Tensor) -> str:
    flat = (block.to(tensor.dtype).contiguous().reshape(-1) for _, block in blocks(tensor))
    return digests.checksum(to_numpy(block).view("uint8").data for block in flat)
