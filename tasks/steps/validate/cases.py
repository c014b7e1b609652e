"""Inputs that can expose a fault: seeded, in range, padded and unpadded, and the user's own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hloflow.runtime import arguments, padding
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.generation import (
    GAINS,
    IDS,
    MASK,
    POSITIONS,
    SEEDS,
    SHORT_CASE,
    SHORT_TOKENS,
    context_length,
    long_steps,
    with_length,
)
from hloflow.spec.options import Options
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.wiring import StagedFunction, parts
from hloflow.storage.formats.tensor_files import read_arrays
from hloflow.tasks.steps.validate import sequences

USER, EXAMPLE, CARRIED = "user's", "example", "carried"
_DRAWN = ("signed", "positive"), ("padded", "unpadded")
"""The generated sets, for a function with no mask and for one with a mask."""
_SMALL_INTEGERS = 8
_FAIR_SAMPLE = 16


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
    shipped: bool = True
    """Whether it also runs at the shipped precision, and end to end."""

    @property
    def drawn(self) -> bool:
        return self.name in _DRAWN[0] + _DRAWN[1]

    @property
    def late(self) -> bool:
        return self.name != SHORT_CASE and SEEDS in self.inputs and GAINS in self.inputs

    @property
    def few_tokens(self) -> bool:
        return self.late or self.name == SHORT_CASE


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
            for variant, case in enumerate(_DRAWN[masked]):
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


def differ_in_kind(specs: Sequence[TensorSpec]) -> bool:
    """Whether the second generated set can show more than another sample of the first would."""
    drawn = [spec for spec in specs if spec.dtype != TOKEN]
    signed = any(dtypes.named(spec.dtype).inexact for spec in drawn)
    small = any(math.prod(spec.static_shape or ()) < _FAIR_SAMPLE for spec in drawn)
    return signed or small or any(spec.mask or sequences.content_of(spec) for spec in drawn)


def short_case(functions: Mapping[str, StagedFunction], name: str, seed: int) -> InputCase:
    """A few tokens from the start of a text. For a chunk, it has the form of a late case."""
    spec, rng = functions[name].inputs[0], np.random.default_rng([seed, 3])
    batch, tokens = spec.static_shape or ()
    ids = _draw(spec.replace(shape=(batch, min(tokens, SHORT_TOKENS))), rng, 1, ())
    inputs = {IDS: ids, MASK: np.ones_like(ids)}
    if functions[name].state:
        inputs |= {
            POSITIONS: np.zeros_like(ids[:, :1]),
            SEEDS: ids[0, :0],
            GAINS: np.zeros(0, "f4"),
        }
    return InputCase(name, SHORT_CASE, inputs)


def sample_inputs(specs: tuple[TensorSpec, ...], options: Options, case: int) -> Arrays:
    function = StagedFunction(inputs=specs, outputs=(), stages=(), results=())
    return make_cases({"": function}, options)[case].inputs


def takes_users_inputs(functions: Mapping[str, StagedFunction], options: Options) -> str:
    """The function and size that `--inputs` fit best. If none does, the main one says why."""
    mains = [next(iter(part.items())) for part in parts(functions)]
    given = read_arrays(options.inputs) if options.inputs and mains[1:] else {}

    def misfit(main: tuple[str, StagedFunction]) -> float:
        function = main[1]
        try:
            own = arguments.by_name(given, function.inputs, "input", function.ignored)
            bound = arguments.bind(function.inputs, padding.pad(function, own)[0])
        except InputError:
            return math.inf
        return sum(array.size for array in bound.values())

    return min(mains, key=misfit)[0]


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
