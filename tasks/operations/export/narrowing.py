"""Core ML has no integers wider than int32, so its export is also tried on large ones.

The inputs that a bundle is validated with may all be small, and then nothing overflows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from hloflow.runtime.effects import Recorder
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.signature import TensorSpec
from hloflow.tasks.operations.export import check, replay
from hloflow.tasks.operations.export.function import ExportedFunction

_SIZES = (1 << 18, 1 << 14, 1 << 10)
"""The first is past the end of any vocabulary. The others are for results that must fit too."""

_INT32 = np.iinfo(np.int32)

Run = Callable[[Arrays], tuple[Arrays, str | None]]
"""Gives the package's outputs, and its first value that overflowed, if any did."""


def is_whole(spec: TensorSpec) -> bool:
    return dtypes.named(spec.dtype).kind in ("int", "uint")


def require_no_overflow(subject: ExportedFunction, usual: Arrays, run: Run) -> None:
    """A program may overflow on purpose, so only one that then differs is refused."""
    for inputs in _large_inputs(subject, usual):
        outputs, overflow = run(inputs)
        if not overflow:
            return  # Smaller inputs are safe too.
        try:
            made = replay.load(subject, Recorder()).run_stored(inputs, subject.name)
        except InputError:
            continue
        if all(map(_fits, made.values())):
            require_same(subject, inputs, made, outputs, overflow)


def require_same(
    subject: ExportedFunction, inputs: Arrays, made: Arrays, outputs: Arrays, overflow: str
) -> None:
    rule = replay.rule_of_programs(subject)
    expected = check.Expected([check.own_answer(subject, rule, "large", inputs, made)], rule, "")
    try:
        check.judge(subject, expected, [outputs], in_f32=False)
    except ValidationError:
        sizes = (int(inputs[s.name].max(initial=0)) for s in subject.inputs if is_whole(s))
        raise InputError(
            f"Core ML narrows 64-bit integers to int32, and that changes the answer: {overflow}, "
            f"for inputs up to {max(sizes, default=0)}",
            "Keep every value within int32, as by taking remainders earlier, or export --to "
            "stablehlo. If your inputs are always small enough, pass --no-validate.",
        ) from None


def _large_inputs(subject: ExportedFunction, usual: Arrays) -> Iterator[Arrays]:
    """With each integer input near its limit.

    A limit that only the examples suggest is exceeded.
    """
    specs = [spec for spec in subject.inputs if is_whole(spec) and not spec.mask]
    random = np.random.default_rng(0)
    for size in _SIZES if specs else ():
        large = {}
        for spec in specs:
            dtype, known = dtypes.named(spec.dtype), spec.limit or 0
            end = known if spec.strict else max(size, known if size == _SIZES[0] else 0)
            end = min(end, 2 ** (dtype.bits - (dtype.kind == "int")), _INT32.max)
            values = np.asarray(random.integers(end // 2, end, spec.static_shape))
            values.flat[: values.size // 2] = end - 1
            large[spec.name] = values.astype(dtype.numpy)
        yield {**usual, **large}


def _fits(array: Array) -> bool:
    whole = array.dtype.kind in "iu"
    return not whole or bool(((array >= _INT32.min) & (array <= _INT32.max)).all())
