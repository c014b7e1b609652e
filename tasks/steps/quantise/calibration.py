"""Text through the original model, a stage at a time, for what each weight is multiplied by.

This loads XLA, so it runs in a child process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hloflow.ir import mlir
from hloflow.ir.rewrite.weight_products import show_inputs, use_of
from hloflow.runtime import arguments, xla
from hloflow.runtime.evaluate import Run, Value, evaluate
from hloflow.spec import dataflow
from hloflow.spec.dtypes import Array
from hloflow.spec.generation import IDS
from hloflow.spec.wiring import Stage, StagedFunction
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.quantise.quantising import STATISTICS_BYTES, Quantising

Moments = list[Array]
"""`x.T @ x` for each run of a weight's columns."""

_WIDEST_RUN, _NARROWEST_RUN = 2048, 32
_MAX_ENERGY = 16
"""The cap on a token's energy, in medians.

A text's first token has thousands, and would dominate.
"""


def calibrate(
    quantising: Quantising, finish: Callable[[list[tuple[list[str], Moments]]], None]
) -> None:
    """After each stage, `finish` gets the weights that share an input, and its statistics."""
    calibration = quantising.calibration
    assert calibration
    # With no results, no window's logits are kept.
    function, programs = calibration.function.replace(results=()), calibration.programs
    weights, runs = Weights(quantising.weights), _runs(function, calibration.tokens)
    compiled: dict[object, tuple[xla.Loaded, list[list[int]]]] = {}
    held: dict[int, Array] = {}
    found: dict[int, Moments] = {}

    def showing(stage: Stage) -> tuple[xla.Loaded, list[list[int]]]:
        own = tuple(at for at, a in stage.weights.items() if a.name in quantising.packings)
        if (stage.program, own) not in compiled:
            compiled[stage.program, own] = _showing_inputs(programs[stage.program], own)
        return compiled[stage.program, own]

    def call(step: dataflow.Call[int], run: Run, taken: list[Value]) -> list[Array]:
        stage = function.stages[step.callee]
        made = showing(stage)[0].on_host(list((dict(enumerate(taken)) | held).values()))
        _add(found, made[len(stage.outputs) :])
        progress.pulse()
        return made[: len(stage.outputs)]

    def in_turn() -> Iterator[tuple[int, list[Run]]]:
        for number, stage in enumerate(function.stages):
            progress.report("quantise", doing=f"at {stage.name}")
            held.update({at: weights.read(operand) for at, operand in stage.weights.items()})
            yield number, runs
            held.clear()
            names = ([stage.arguments[at].name for at in own] for own in showing(stage)[1])
            finish(list(zip(names, found.values(), strict=True)))
            found.clear()

    evaluate(
        *dataflow.of_stages(function, lambda number: number), runs, weights.read, call, in_turn()
    )


def _showing_inputs(program: bytes, positions: Sequence[int]) -> tuple[xla.Loaded, list[list[int]]]:
    with mlir.parsed(program) as module:
        given = mlir.main_block(module).arguments
        sharing = show_inputs(module, {at: use for at in positions if (use := use_of(given[at]))})
        shown = mlir.to_bytecode(module)
    return xla.load_on_cpu(shown), sharing


def _runs(function: StagedFunction, tokens: Sequence[int]) -> list[Run]:
    """Whole windows. The last is filled from the start of the text."""
    shape = next(spec.static_shape or () for spec in function.inputs if spec.name == IDS)
    calls = np.resize(np.array(tokens), (-(-len(tokens) // (shape[0] * shape[1])), *shape))
    return [Run(arguments.bind(function.inputs, {IDS: ids})) for ids in calls]


def _add(found: dict[int, Moments], inputs: Sequence[Array]) -> None:
    columns = sum(each.shape[1] for each in inputs) or 1
    widest = min(max(STATISTICS_BYTES // (4 * columns), _NARROWEST_RUN), _WIDEST_RUN)
    for number, rows in enumerate(inputs):
        with np.errstate(all="ignore"):
            energy = np.einsum("tk,tk->t", rows, rows)
            rows = rows * np.sqrt(np.fmin(_MAX_ENERGY * np.median(energy) / energy, 1))[:, None]
            pieces = np.array_split(rows, -(-rows.shape[1] // widest), axis=1)
            sums = found.setdefault(number, [np.zeros((p.shape[1],) * 2, "f4") for p in pieces])
            for total, piece in zip(sums, pieces, strict=True):
                total += piece.T @ piece
