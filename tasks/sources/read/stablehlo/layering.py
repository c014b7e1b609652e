"""Giving each layer of a module its own ops, and only its own rows of what is stacked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hloflow.ir import mlir, stacks
from hloflow.ir.mlir import Module
from hloflow.ir.read.rows import take_rows
from hloflow.ir.read.stacked_weights import slice_weights
from hloflow.ir.read.unroll import WholeLoop, number_bodies, unroll
from hloflow.ir.rewrite.weight_products import is_only_multiplied
from hloflow.ir.shard import shardings
from hloflow.spec.errors import some
from hloflow.spec.sizes import format_size
from hloflow.spec.stacking import Stacking
from hloflow.spec.wiring import Operand
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.restacked import restacked
from hloflow.storage.tensors.weights import Weights

_WORTH_A_NOTE = 0.05
"""The share of the weights that a loop must hold for its being whole to matter."""


@dataclass(frozen=True)
class Layering:
    """`ModuleOrigin` and `Model` say what these are."""

    arguments: tuple[Operand, ...]
    weights: dict[str, LazyTensor]
    loops: frozenset[str]
    layered: frozenset[str]
    stacked: dict[str, Stacking]
    largest_whole: int
    whole_loops: tuple[str, ...]


def by_layer(
    module: Module, arguments: Sequence[Operand], weights: Mapping[str, LazyTensor]
) -> Layering:
    main = mlir.main(module)
    number_bodies(main)
    if shardings.partitions(module) == 1 and any(map(stacks.is_annotation, mlir.walk(main))):
        shardings.forget(module)  # They would differ between one layer and the next.
    taken = zip(mlir.body(main).arguments, arguments, strict=True)
    named = {value: operand.name for value, operand in taken if operand.kind == "weight"}
    unrolled = unroll(main, named)
    if unrolled.loops:
        take_rows(main, set(named), unrolled.counters)
    sliced = slice_weights(main, arguments)
    stacked = {name: how for name, how in sliced.stacks.items() if how.reorders}
    stored = {name: restacked(tensor, stacked.get(name)) for name, tensor in weights.items()}
    taken = zip(mlir.body(main).arguments, sliced.arguments, strict=True)
    whole = (operand for value, operand in taken if not is_only_multiplied(value))
    loops = [*unrolled.whole]
    if uneven := unrolled.sliced - sliced.stacks.keys():
        loops.append(WholeLoop(frozenset(uneven), "the layers take uneven parts of them"))
    return Layering(
        arguments=tuple(sliced.arguments),
        weights=stored,
        loops=frozenset(unrolled.loops),
        layered=frozenset(sliced.stacks),
        stacked=stacked,
        largest_whole=max((Weights(stored).bytes_of([each]) for each in whole), default=0),
        whole_loops=tuple(filter(None, (_note(loop, weights) for loop in dict.fromkeys(loops)))),
    )


def _note(loop: WholeLoop, weights: Mapping[str, LazyTensor]) -> str | None:
    size = sum(weights[name].nbytes for name in loop.weights)
    if size < _WORTH_A_NOTE * Weights(weights).nbytes:
        return None
    return (
        f"The loop over {some(sorted(loop.weights), most=3)} keeps those weights whole, because "
        f"{loop.reason}. One stage needs all {format_size(size)} of them at once, on one device. "
        "Export it with a fixed number of layers, each of which slices its own weights."
    )
