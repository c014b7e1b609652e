"""Answers queries with a model whose weights are deferred, one pass for each precision."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache

from hloflow.spec.dtypes import Array, Arrays, nested, under
from hloflow.spec.generation import IDS, LOGITS, MASK, SEEDS
from hloflow.spec.packing import part_name
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.model import Oracle, Query, SourceLayer
from hloflow.tasks.base.origin import CheckpointOrigin
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.calling.arrays import HALVES, Module, Tensor, to_numpy, to_torch
from hloflow.tasks.sources.calling.layers import skipped, tapped, unchanged
from hloflow.tasks.sources.calling.recurrence import is_recurrent
from hloflow.tasks.sources.calling.transformers_model import COUNTS, call_forward, code_with
from hloflow.tasks.sources.reference.huggingface import cached
from hloflow.tasks.sources.reference.huggingface.deferred import (
    Deferred,
    blocks,
    checksum,
    rows,
    widened,
)
from hloflow.tasks.sources.reference.huggingface.layer_kinds import LayerKinds
from hloflow.tasks.sources.reference.huggingface.loader import load, replace
from hloflow.tasks.sources.reference.huggingface.resume import Passage

_PIECE_ROWS = 512
_STRIDE = 199
"""The tokens of a long text that go in at once. No chunk of ours has the same borders."""

_KEPT = "logits_to_keep"

_PRODUCTS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"),
    *("conv1d", "conv2d", "conv3d"),
}


class TransformersOracle(Oracle):
    """The model as `from_pretrained` loads it, with each weight read only while it is in use."""

    def __init__(
        self,
        origin: CheckpointOrigin,
        weights: Collection[str],
        packed: Collection[str],
        quantised: Mapping[str, LazyTensor],
    ) -> None:
        self._origin, self._folder = origin, tempfile.TemporaryDirectory(prefix="hloflow-")
        own = (n for n in weights if n not in origin.buffers and n not in origin.adapted)
        self._keys = {part_name(key) if key in packed else key: key for key in own}
        self._model, self._stored, self._places = load(origin, self._folder.name, packed, quantised)
        self._kinds = LayerKinds(self._model)

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        return self.advance(queries, frozenset(), True, {})[0]

    def windows(self) -> set[int]:
        return cached.windows(self._model)

    def has_indexer(self) -> bool:
        return bool(code_with(self._model, COUNTS))

    def layers(self) -> dict[str, SourceLayer]:
        def roles(prefix: str) -> dict[str, str]:
            own = (place for place in self._places if place.startswith(prefix))
            return {place.removeprefix(prefix): self._places[place] for place in own}

        kinds = self._kinds.digests().items()
        return {name: SourceLayer(kind=kind, weights=roles(f"{name}.")) for name, kind in kinds}

    def read_through(self, query: Query, rows: Array) -> Array:
        """Some of transformers' recurrences can't go on from a state, so those take it whole."""
        if is_recurrent(self._model):
            whole = [Query(query.function, query.inputs | {_KEPT: rows}, query.wide)]
            return _run(self._model, (), whole, Passage({}), None, self._kinds)[0][LOGITS]
        cache, found, count = cached.growing(self._model), [], query.inputs[IDS].shape[1]
        with progress.aside("long text", "by the source", total=count, unit="tokens") as advance:
            for start in range(0, count, _STRIDE):
                stop = start + _STRIDE
                inputs = {IDS: query.inputs[IDS][:, start:stop], MASK: query.inputs[MASK][:, :stop]}
                own = [Query(query.function, inputs, query.wide)]
                [answer] = _run(self._model, (), own, Passage({}), None, self._kinds, cache)
                found.append(answer[LOGITS][:, rows[(rows >= start) & (rows < stop)] - start])
                advance(_STRIDE)
        return np.concatenate(found, axis=1)

    def advance(
        self, queries: Sequence[Query], until: frozenset[str], last: bool, state: Arrays
    ) -> tuple[list[Arrays], Arrays | None]:
        """One pass for each precision and shape. A batch's state goes by its queries' numbers."""
        left_out = frozenset().union(*(query.left_out for query in queries))
        layers = [layer for layer in self._origin.profile.layers if layer not in left_out]
        answers, left, self._kinds = dict[int, Arrays](), Arrays(), LayerKinds(self._model)
        stop = None if last else until & _probes_of(layers)
        batches: dict[tuple[bool, object], list[int]] = defaultdict(list)
        for index, query in enumerate(queries):
            shapes = tuple(sorted((name, array.shape) for name, array in query.inputs.items()))
            batches[query.wide, index if SEEDS in query.inputs else shapes].append(index)

        def run(indices: list[int]) -> None:
            passage = Passage(under(str(indices), state))
            asked = [queries[index] for index in indices]
            found = _run(self._model, layers, asked, passage, stop, self._kinds)
            answers.update(zip(indices, found, strict=True))
            left.update(nested(str(indices), passage.state()))

        for indices in batches.values():
            try:
                if len(indices) > 1 and under(str(indices[:1]), state):
                    raise _NotBatchFirstError
                run(indices)
            except _NotBatchFirstError:
                for index in indices:
                    run([index])
        return [answers[index] for index in range(len(queries))], None if last else left

    def checksums(self, names: Collection[str] | None = None, last: bool = True) -> dict[str, str]:
        tensors = {n: self._stored[key] for n, key in self._keys.items() if key in self._stored}
        tensors |= {name: self._model.get_buffer(name) for name in self._origin.buffers}
        return {n: checksum(tensor) for n, tensor in tensors.items() if names is None or n in names}

    def close(self) -> None:
        self._folder.cleanup()


def _probes_of(layers: Collection[str]) -> set[str]:
    return {f"{layer}:{end}" for layer in layers for end in ("in", "out")}


def _math_type(dtype: Any) -> Any:
    """The type to multiply in.

    Half-precision products accumulate in f32 anyway, so where the CPU has no instructions for
    them it is as exact, and many times faster, to upcast, multiply and round.
    """
    native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.float32 if dtype in HALVES and not native else dtype


class _Streaming(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Works through large weights in blocks, so that none is ever whole in memory."""

    def __init__(self, passage: Passage) -> None:
        super().__init__()
        self._passage, self._buffer = passage, torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], Deferred) and args[1].ndim == 2:
            if func is functional.linear:
                return self._linear(*args, **kwargs)
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return self._passage.lookup(partial(_embedding, *args[:2]))
        if getattr(func, "__name__", "") == "topk":
            return _first_of_equals(*args, **kwargs)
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


def _first_of_equals(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """`topk`, which leaves open which of equal scores it takes. An indexer has many zeros."""
    ranked = torch.sort(input, dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, k) for each in ranked])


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


class _FarEnoughError(Exception):
    """The layers that were asked for have run."""


def _run(
    model: Module,
    layers: Sequence[str],
    queries: Sequence[Query],
    passage: Passage,
    until: Set[str] | None,
    kinds: LayerKinds,
    cache: DynamicCache | None = None,
) -> list[Arrays]:
    """Queries of one precision and shape, as one batch: to the end, or `until` these probes."""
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
        # Gemma 3n's streams come before its batch, and may be as many.
        if not value.ndim or len(value) != batch or value.shape[1:-2] == (batch,):
            raise _NotBatchFirstError
        return list(value.chunk(len(queries)))

    def tap(probe: str, value: Tensor) -> None:
        for query, found, share in zip(queries, answers, shares(value), strict=True):
            if probe in query.probes:
                found[probe] = to_numpy(share.clone())
        if probe.endswith(":in"):
            progress.report("reference", doing=f"at {probe.removesuffix(':in')}")
        waiting.discard(probe)
        if until is not None and not waiting:
            raise _FarEnoughError

    waiting = set(until or ()) - _probes_of(passage.done)
    to_run = [layer for layer in layers if layer not in passage.done]
    outputs: dict[str, Tensor] = {}
    with (
        unchanged(model),
        torch.no_grad(),
        suppress(_FarEnoughError),
        _in_f32(model) if wide else nullcontext(),
        passage.through(model, layers),
        tapped(model, to_run, tap),
        skipped(model, layers, queries[0].left_out),
        _Streaming(passage),
        kinds.watching(layers, passage.done),
    ):
        if SEEDS in inputs:
            outputs = cached.call_late(model, inputs, to_run, tap)
        elif cache is not None:
            outputs = cached.call_cached(model, inputs, cache)
        else:
            outputs = call_forward(model, inputs)
    for name, value in outputs.items():
        for found, share in zip(answers, shares(value), strict=True):
            found[name] = to_numpy(share)
    return answers
