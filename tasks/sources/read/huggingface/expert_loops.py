"""Mixtures that don't use transformers' interface for experts, traced in the form that it gives.

Their own code picks out each expert's tokens in shapes that depend on the data, or zeroes the other
tokens. While they are traced, their values are experts x tokens x features, and the rows that chose
their expert are summed in the end.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.read.huggingface.experts import (
    expert_linear,
    has_experts,
    sum_of_chosen,
)

_EVERY = object()
"""The one expert that a loop over the experts is given. It stands for them all."""


def give_fixed_shapes(model: Module) -> None:
    for module in model.modules():
        if hasattr(module, "num_experts") and (mode := _mode_for(module)):
            module.forward = partial(_under, mode, module.forward)


def _mode_for(module: Module) -> Callable[[], Any] | None:
    if has_experts(module):
        return None
    loops = "top_k_index" in inspect.signature(module.forward).parameters
    batches = hasattr(module, "top_k") and any("bmm" in _names_in(c) for c in module.children())
    if loops or batches:
        return partial(_AllAtOnce, module.num_experts)
    return _counting if {"tolist", "split"} & {*_names_in(module)} else None


def _names_in(module: Module) -> Sequence[str]:
    return getattr(getattr(module.forward, "__code__", None), "co_names", ())


def _under(mode: Callable[[], Any], forward: Any, *args: Any, **kwargs: Any) -> Any:
    with mode():
        return forward(*args, **kwargs)


def _first_two(args: Sequence[Any]) -> Sequence[Any]:
    return [*args, None, None][:2]


class _NoTensor:
    """An op that isn't known to keep the experts apart is an error."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


@dataclass(frozen=True)
class _Row(_NoTensor):
    """`stack[expert]`"""

    stack: Tensor
    expert: object
    turned: bool = False

    @property
    def T(self) -> _Row:
        return replace(self, turned=not self.turned)


class _AllAtOnce(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`for expert in hit.nonzero()`, with `where(mask[expert])` and then `index_add_` inside.

    Or `bmm` of a copy of the tokens for each expert, scaled by the router, and then `sum(dim=0)`.
    """

    def __init__(self, experts: int) -> None:
        super().__init__()
        self._experts, self._multiplied = experts, False
        self._choices: Tensor = None
        self._tokens: Tensor = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, second = _first_two(args)
        if func is torch.Tensor.nonzero:
            return [[_EVERY]]
        if func is torch.Tensor.__getitem__ and second is _EVERY:
            return _Row(first, _EVERY)
        if func is torch.where and isinstance(first, _Row):
            places = first.stack[: self._experts].int().argmax(1)
            self._tokens = torch.arange(places.shape[1]).expand(places.shape)
            return places, self._tokens
        if func is torch.Tensor.__getitem__ and second is self._tokens is not None:
            return first
        if isinstance(second, _Row) and func in (torch.matmul, torch.Tensor.matmul):
            self._multiplied = True
            return expert_linear(first, second.stack, not second.turned)
        if self._multiplied and getattr(first, "ndim", 0) == 3 and len(first) == self._experts:
            if func is torch.Tensor.view and args[1:] == (-1, first.shape[-1]):
                return first
            if func is torch.Tensor.sum and kwargs == {"dim": 0}:
                return sum_of_chosen(first, self._choices)
        if func is torch.Tensor.index_add_:
            return first.add_(sum_of_chosen(args[3], self._choices))
        made = func(*args, **(kwargs or {}))
        self._multiplied |= func is torch.bmm
        if func in (functional.one_hot, torch.topk):
            self._choices = made[1] if func is torch.topk else first
        return made


@contextmanager
def _counting() -> Iterator[None]:
    """A router's `counts.tolist()` stays a tensor, by which the sorted tokens are then split."""
    with swapped(FakeTensor, tolist=lambda counts: _Sizes(counts)), _Split():
        yield


class _Split(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`cat([linear(part, stack[expert]) for expert, part in enumerate(rows.split(counts))])`"""

    _has_split = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, second = _first_two(args)
        if func is torch.Tensor.split and isinstance(second, _Sizes):
            self._has_split, ends = True, second.counts.cumsum(0)
            owners = (torch.arange(len(first))[:, None] >= ends).sum(1, keepdim=True)
            return [_Part(first, owners, number) for number in range(len(ends))]
        if func is torch.Tensor.__getitem__ and self._has_split and isinstance(second, int):
            return _Row(first, second)
        if func is functional.linear and isinstance(first, _Part) and len(args) == 2 and not kwargs:
            assert isinstance(second, _Row) and second.expert == first.expert and not second.turned
            return replace(first, stack=second.stack)
        if func is torch.cat and isinstance(part := first[0], _Part):
            assert all(
                each.expert == n and each.stack is part.stack for n, each in enumerate(first)
            )
            return sum_of_chosen(expert_linear(part.rows, part.stack, False), part.owners)
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Sizes:
    counts: Tensor


@dataclass(frozen=True)
class _Part(_NoTensor):
    """The `rows` that one expert owns, perhaps times its own of the `stack` of weights."""

    rows: Tensor
    owners: Tensor
    expert: int
    stack: Tensor = None
