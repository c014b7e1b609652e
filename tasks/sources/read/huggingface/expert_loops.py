"""Mixtures that pick out each expert's tokens themselves, in shapes that depend on the data.

They don't use transformers' interface for experts. While they are traced, every expert gets every
token, and only the rows that chose it are kept.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.read.huggingface.experts import are_experts


def give_fixed_shapes(model: Module) -> None:
    for module in model.modules():
        taken = inspect.signature(module.forward).parameters
        if "top_k_index" in taken and hasattr(module, "num_experts") and not are_experts(module):
            module.forward = partial(_under, partial(_Loop, module.num_experts), module.forward)
        elif hasattr(module, "num_experts") and {"tolist", "split"} & {*_names_in(module)}:
            module.forward = partial(_under, _counting, module.forward)


def _names_in(module: Module) -> Sequence[str]:
    return getattr(getattr(module.forward, "__code__", None), "co_names", ())


def _under(mode: Callable[[], Any], forward: Any, *args: Any, **kwargs: Any) -> Any:
    with mode():
        return forward(*args, **kwargs)


class _Loop(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`for expert in hit.nonzero()`, with `where(mask[expert])` and then `index_add_` inside."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self._experts = experts
        self._chosen: Tensor = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.nonzero:
            return [[expert] for expert in range(self._experts)]
        if func is torch.where and len(args) == 1:
            self._chosen = args[0].bool().any(0)
            return args[0].int().argmax(0), torch.arange(len(self._chosen))
        if func is torch.Tensor.index_add_:
            return args[0].add_(torch.where(self._chosen[:, None], args[3], 0))
        return func(*args, **(kwargs or {}))


@contextmanager
def _counting() -> Iterator[None]:
    """A router's `counts.tolist()` stays a tensor, by which the sorted tokens are then split."""
    with swapped(FakeTensor, tolist=lambda counts: _Sizes(counts)), _Split():
        yield


class _Split(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.split and isinstance(args[1], _Sizes):
            rows, counts = args[0], args[1].counts
            owners = (torch.arange(len(rows))[:, None] >= counts.cumsum(0)).sum(1, keepdim=True)
            return [_Part(rows, owners == number) for number in range(len(counts))]
        if func is torch.nn.functional.linear and isinstance(args[0], _Part):
            return _Part(func(args[0].rows, *args[1:], **(kwargs or {})), args[0].own)
        if func is torch.cat and isinstance(args[0][0], _Part):
            return sum(torch.where(part.own, part.rows, 0) for part in args[0])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Sizes:
    counts: Tensor


@dataclass(frozen=True)
class _Part:
    """Some of the `rows`. It isn't a tensor, so an op that could mix rows is an error."""

    rows: Tensor
    own: Tensor

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented
