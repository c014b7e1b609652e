"""Answers queries with a model whose weights are deferred, one pass for each precision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from hloflow.spec.dtypes import Arrays
from hloflow.tasks.model import Oracle, Query
from hloflow.tasks.origin import CheckpointOrigin
from hloflow.tasks.read.huggingface.inputs import call_forward
from hloflow.tasks.read.torch.arrays import HALVES, Module, Tensor, to_numpy, to_torch
from hloflow.tasks.read.torch.layers import tapped
from hloflow.tasks.reference.huggingface.deferred import Deferred, blocks, checksum, rows, widened
from hloflow.tasks.reference.huggingface.loader import loaded, replace

_PIECE_ROWS = 512
_PRODUCTS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"),
    *("conv1d", "conv2d", "conv3d"),
}


class TransformersOracle(Oracle):
    """The model as `from_pretrained` loads it, with each weight read only while it is in use.

    Each `answer` loads it afresh, since a call may leave it changed, as LongRoPE does its buffers.
    The checksums share the first load, and are taken before any call.
    """

    def __init__(self, origin: CheckpointOrigin, weights: Collection[str]) -> None:
        self._origin = origin
        self._keys = [n for n in weights if n not in origin.buffers and n not in origin.adapted]
        self._checksums: dict[str, str] = {}

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        with loaded(self._origin) as (model, stored):
            if not self._checksums:
                tensors = {key: stored[key] for key in self._keys if key in stored}
                tensors |= {name: model.get_buffer(name) for name in self._origin.buffers}
                self._checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
            return _answer(model, self._origin.profile.layers, queries)

    def checksums(self) -> dict[str, str]:
        if not self._checksums:
            self.answer([])
        return self._checksums


def _math_type(dtype: Any) -> Any:
    """The type to multiply in.

    Half-precision products accumulate in f32 anyway, so where the CPU has no instructions for
    them it is as exact, and many times faster, to upcast, multiply and round.
    """
    native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.float32 if dtype in HALVES and not native else dtype


class _Streaming(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Works through large weights in blocks, so that none is ever whole in memory."""

    def __init__(self) -> None:
        super().__init__()
        self._buffer = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], Deferred) and args[1].ndim == 2:
            if func is functional.linear:
                return self._linear(*args, **kwargs)
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return _embedding(*args[:2])
        if getattr(func, "__name__", "") in _PRODUCTS and args and torch.is_tensor(args[0]):
            dtype, math = args[0].dtype, _math_type(args[0].dtype)
            if math != dtype:
                args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(math), (args, kwargs))
                return func(*args, **kwargs).to(dtype)
        return func(*args, **kwargs)

    def _upcast(self, block: Tensor, dtype: Any) -> Tensor:
        """Into one reused buffer, because faulting in fresh pages costs as much as the product."""
        if block.dtype == dtype:
            return block
        if self._buffer.numel() < block.numel() or self._buffer.dtype != dtype:
            self._buffer = torch.empty(block.numel(), dtype=dtype)
        return self._buffer[: block.numel()].view(block.shape).copy_(block)

    def _linear(self, x: Tensor, weight: Deferred, bias: Tensor | None = None) -> Tensor:
        math = _math_type(x.dtype)
        result = x.new_empty((*x.shape[:-1], len(weight)))
        x = x.to(math)
        shifts = None if bias is None else rows(bias, 0, len(weight)).to(math, copy=True)
        for place, block in blocks(weight):
            # A smaller piece is still in the CPU's cache when it is multiplied.
            for number, piece in enumerate(block.split(_PIECE_ROWS)):
                first = place.start + number * _PIECE_ROWS
                at = slice(first, first + len(piece))
                shift = None if shifts is None else shifts[at]
                result[..., at] = functional.linear(x, self._upcast(piece, math), shift)
        return result


def _embedding(ids: Tensor, table: Deferred) -> Tensor:
    if ids.numel() and not 0 <= ids.min() <= ids.max() < len(table):
        raise IndexError(f"an index is outside an embedding's {len(table)} rows")
    result = torch.empty((*ids.shape, table.shape[1]), dtype=table.dtype)
    for place, block in blocks(table):
        here = (ids >= place.start) & (ids < place.stop)
        result[here] = block[ids[here] - place.start].to(table.dtype)
    return result


@contextmanager
def _in_f32(model: Module) -> Iterator[None]:
    state = dict(model.named_parameters(remove_duplicate=False))
    state.update(model.named_buffers(remove_duplicate=False))
    with ExitStack() as undo:
        for name, tensor in state.items():
            undo.callback(replace, model, name, tensor)
            replace(model, name, widened(tensor))
        yield


class _NotBatchFirstError(Exception):
    """A probe or output can't be shared out among the queries of a batch."""


def _answer(model: Module, layers: Sequence[str], queries: Sequence[Query]) -> list[Arrays]:
    batches: dict[tuple[bool, object], list[int]] = defaultdict(list)
    for index, query in enumerate(queries):
        shapes = tuple(sorted((name, array.shape) for name, array in query.inputs.items()))
        batches[query.wide, shapes].append(index)
    answers: dict[int, Arrays] = {}
    for indices in batches.values():
        try:
            results = _run(model, layers, [queries[index] for index in indices])
        except _NotBatchFirstError:
            results = [_run(model, layers, [queries[index]])[0] for index in indices]
        answers.update(zip(indices, results, strict=True))
    return [answers[index] for index in range(len(queries))]


def _run(model: Module, layers: Sequence[str], queries: Sequence[Query]) -> list[Arrays]:
    """Queries of one precision and shape, as one batch."""
    names, wide = queries[0].inputs, queries[0].wide
    inputs = {name: torch.cat([to_torch(q.inputs[name]) for q in queries]) for name in names}
    for name, value in inputs.items():
        if value.is_floating_point():
            inputs[name] = widened(value) if wide else value.to(model.dtype)
    batch = len(next(iter(inputs.values())))
    answers: list[Arrays] = [{} for _ in queries]

    def shares(value: Tensor) -> Sequence[Tensor]:
        if len(queries) == 1:
            return [value]
        if not value.ndim or len(value) != batch:
            raise _NotBatchFirstError
        return list(value.chunk(len(queries)))

    def tap(probe: str, value: Tensor) -> None:
        for query, found, share in zip(queries, answers, shares(value), strict=True):
            if probe in query.probes:
                found[probe] = to_numpy(share.clone())

    with _in_f32(model) if wide else nullcontext(), tapped(model, layers, tap), _Streaming():
        outputs = call_forward(model, inputs)
    for name, value in outputs.items():
        for found, share in zip(answers, shares(value), strict=True):
            found[name] = to_numpy(share)
    return answers
