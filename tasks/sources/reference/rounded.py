"""The weights that `--dtype` rounds, and which of them are the matmuls' weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from hloflow.spec.generation import TOKENIZER, predicts_text
from hloflow.spec.wiring import Operand, parts
from hloflow.tasks.base.model import Model, Rounding
from hloflow.tasks.base.process import child


def rounding_of(model: Model) -> Rounding:
    names: set[str] = set()
    if model.unrounded:
        names = child.call(_multiplied, list(_programs(model)), doing="finding the matmuls")
    matrices = {n for n in names & model.unrounded.keys() if len(model.unrounded[n].shape) > 1}
    functions = model.programs.functions if model.programs else model.functions
    return Rounding(
        saved=model.unrounded,
        others=tuple(sorted(model.unrounded.keys() - matrices)),
        as_computed=model.as_computed,
        judged_on_text=TOKENIZER in model.assets and predicts_text(functions, model.assets.get),
    )


def _programs(model: Model) -> Iterator[tuple[bytes, Mapping[int, Operand]]]:
    """Those of each part's main function at its largest, with the weights that they take."""
    functions: Mapping[str, Any] = model.programs.functions if model.programs else model.functions
    mains = (next(iter(part.values())) for part in parts(functions))
    for main in (each for each in mains if not each.size_of):
        if model.programs:
            yield from ((model.programs.portable[s.program], s.weights) for s in main.stages)
        else:
            yield main.module, {at: a for at, a in enumerate(main.arguments) if a.kind == "weight"}


def _multiplied(programs: list[tuple[bytes, Mapping[int, Operand]]]) -> set[str]:
    from hloflow.ir import mlir
    from hloflow.ir.rewrite.multiplied import multiplied

    found: set[str] = set()
    for program, weights in programs:
        with mlir.parsed(program) as module:
            found |= multiplied(module, {at: weight.names for at, weight in weights.items()})
    return found
