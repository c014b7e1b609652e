"""Inputs that can expose a fault: seeded, in range, padded and unpadded, and the user's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hloflow.runtime import arguments, padding
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.generation import IDS, context_length, long_steps, with_length
from hloflow.spec.options import Options
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.formats.tensor_files import read_arrays
from hloflow.tasks.steps.validate import sequences

USER, EXAMPLE = "user's", "example"
_SMALL_INTEGERS = 8


@dataclass(frozen=True)
class InputCase:
    function: str
    name: str
    inputs: Arrays
    expected: Arrays = field(default_factory=dict)
    padded: bool = False
    """Whether the runtime's padding made these inputs out of shorter ones."""
    long: bool = False
    """Whether they are longer than the stored function takes, and so go through in chunks."""


def make_cases(
    functions: Mapping[str, StagedFunction], options: Options, examples: Arrays | None = None
) -> list[InputCase]:
    cases, context = [], context_length(functions) if long_steps(functions) else None
    for position, (name, function) in enumerate(functions.items()):
        if function.carried:  # `forward`'s cases check it.
            continue
        own = _users_case(name, function, options, context) if position == 0 else None
        if any(spec.dtype != TOKEN for spec in function.inputs):
            masked = any(spec.mask for spec in function.inputs)
            names = ("padded", "unpadded") if masked else ("signed", "positive")
            for variant, case in enumerate(names):
                rng = np.random.default_rng([options.seed, variant])
                drawn = {
                    s.name: _draw(s, rng, variant, function.inputs)
                    for s in function.inputs
                    if s.dtype != TOKEN
                }
                cases.append(InputCase(name, case, arguments.bind(function.inputs, drawn)))
        elif not own:
            cases.append(InputCase(name, "empty", arguments.bind(function.inputs, {})))
        shapes = {spec.name: spec.shape for spec in function.inputs if spec.dtype != TOKEN}
        # `--input-shape` may have left the examples behind.
        if position == 0 and examples and shapes == {n: a.shape for n, a in examples.items()}:
            cases.append(InputCase(name, EXAMPLE, arguments.bind(function.inputs, examples)))
        cases += [own] if own else []
        if context and options.whole_length:
            whole, rng = with_length(function, context), np.random.default_rng([options.seed, 2])
            text = {spec.name: _draw(spec, rng, 1, whole.inputs) for spec in whole.inputs}
            cases.append(InputCase(name, "whole length", text, long=True))
    return cases


def sample_inputs(specs: tuple[TensorSpec, ...], options: Options, case: int) -> Arrays:
    function = StagedFunction(inputs=specs, outputs=(), stages=(), results=())
    return make_cases({"": function}, options)[case].inputs


def _users_case(
    name: str, function: StagedFunction, options: Options, context: int | None
) -> InputCase | None:
    if not options.inputs and not options.expected:
        return None
    if not options.inputs and any(spec.dtype != TOKEN for spec in function.inputs):
        raise InputError("--expected needs --inputs", "Pass the inputs that give those outputs.")
    own = read_arrays(options.inputs) if options.inputs else {}
    own = arguments.by_name(own, function.inputs, "input", function.ignored)
    count = own[IDS].shape[-1] if IDS in own and own[IDS].ndim else 0
    if long := bool(context) and count > (function.inputs[0].shape[-1] or 0):
        function = with_length(function, min(count, context or 0))
    inputs = arguments.bind(function.inputs, padding.pad(function, own)[0])
    shortened = bool(function.lengths) and any(inputs[n].shape != a.shape for n, a in own.items())
    if shortened and options.expected:
        raise InputError(
            f"--expected needs full-length inputs, and those in {options.inputs} are shorter",
            "Pad both files, or convert with their length as --seq-len.",
        )
    given = read_arrays(options.expected) if options.expected else {}
    if options.expected and not given:
        raise InputError(f"{options.expected} holds no arrays", "Save the outputs by name.")
    given = arguments.by_name(given, function.outputs, "output")
    expected = {
        s.name: arguments.shaped(s, given[s.name]) for s in function.outputs if s.name in given
    }
    return InputCase(name, USER, inputs, expected, padded=shortened, long=long)


def _draw(
    spec: TensorSpec, rng: np.random.Generator, variant: int, inputs: Sequence[TensorSpec]
) -> Array:
    """The second variant is unpadded and positive, for functions such as log that need that."""
    dtype, shape = dtypes.named(spec.dtype), spec.static_shape or ()
    values: Array
    if spec.mask:
        values = np.ones(shape) if variant else _padding(shape, rng)
    elif dtype.inexact:
        draw = partial(rng.uniform, 0.1, 1, shape) if variant else partial(rng.normal, size=shape)
        values = np.asarray(draw() + 1j * draw() if dtype.kind == "complex" else draw())
    elif (meant := sequences.draw(spec, variant, inputs)) is not None:
        values = meant
    else:
        most = 2 ** (dtype.bits - (dtype.kind == "int"))
        limit = min(spec.limit or _SMALL_INTEGERS, most)
        values = np.asarray(rng.integers(0, limit, shape))
        if spec.limit and values.size > 2:
            values.flat[values.size // 2] = limit - 1  # The table's last row.
    return values.astype(dtype.numpy)


def _padding(shape: Sequence[int], rng: np.random.Generator) -> Array:
    """A gap in each row, and trailing padding in every other one.

    Padding at the end alone hides a dropped mask from a causal model. Padding at the start
    leaves positions with nothing to attend to, where frameworks differ or give NaN.
    """
    mask = np.ones(shape)
    length = shape[-1] if shape else 0
    for index, row in enumerate(mask.reshape(-1, length) if length > 2 else []):
        start = int(rng.integers(1, max(length // 3, 2)))
        row[start : start + max(length // 4, 1)] = 0
        if index % 2:
            row[-max(length // 8, 1) :] = 0
    return mask
