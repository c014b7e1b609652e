"""A transformers model's functions at each size that `--batch` and `--seq-len` list."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from hloflow.spec.errors import InputError
from hloflow.spec.generation import FORWARD, IDS, generates
from hloflow.spec.options import Options
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Dimension, other_size, sized_name
from hloflow.tasks.base.model import Function

Functions = dict[str, Function]
Export = Callable[[Options], tuple[Functions, list[str]]]
"""The functions at one size, and notes on them."""


def at_each_size(export: Export, options: Options) -> tuple[Functions, list[str]]:
    if options.size:
        raise InputError(
            "--size names a symbolic dimension, which a checkpoint doesn't have",
            "Give its sizes with --batch and --seq-len, like --batch 1,8 --seq-len 32,128.",
        )
    largest, *smaller = options.each_size()
    found, notes = export(largest.replace(inputs=None) if smaller else largest)
    decoder, text = generates(found), _tokens(found[FORWARD])
    if not smaller and (decoder or options.shapes or options.rows == 1):
        return found, notes
    if (decoder or not text) and any(each.length != largest.length for each in smaller):
        notes.append(f"Of the lengths of --seq-len, only {largest.length} is needed.")
        smaller = [each for each in smaller if each.length == largest.length]
    found = {name: _sized(each, options.rows, options.rows) for name, each in found.items()}
    for each in smaller:
        own = export(each.replace(inputs=None))[0]
        if generates(own) != decoder:
            raise InputError(
                f"the model generates at only one of the batches {each.rows} and {options.rows}",
                "Convert it with one --batch, or with --forward-only.",
            )
        for name, function in own.items():
            function = _sized(function, each.rows, options.rows)
            sizes = {"batch": each.rows} if decoder else function.sizes
            found[sized_name(name, sizes)] = replace(
                function, size_of=name if name in found else None
            )
    return found, notes


def _tokens(function: Function) -> int | None:
    return next((spec.shape[-1] for spec in function.inputs if spec.name.endswith(IDS)), None)


def _sized(function: Function, batch: int, largest: int) -> Function:
    """The batch comes first in each tensor, which validation checks, unless it is state."""
    state = {each.name: each.batch_axis for each in function.state}

    def axes(specs: Sequence[TensorSpec]) -> Mapping[str, tuple[int, ...]]:
        listed = ((spec, state.get(spec.name, 0)) for spec in specs if spec.shape)
        return {spec.name: (axis,) for spec, axis in listed if spec.shape[axis] == batch}

    rows = Dimension(
        name="batch",
        inputs=dict(axes(function.inputs)),
        outputs=dict(axes(function.outputs)),
        checked_at=min(other_size(largest), 3),
    )
    sizes = {"batch": batch} | ({"tokens": count} if (count := _tokens(function)) else {})
    return replace(function, sizes=function.sizes or sizes, dimensions=(rows,))
