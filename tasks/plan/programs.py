"""Cutting a model's functions. This runs in a child process, since it loads MLIR."""

from __future__ import annotations

from collections.abc import Mapping

from hloflow.spec import digests
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks import repeats
from hloflow.tasks.model import Function, Programs
from hloflow.tasks.process import progress
from hloflow.tasks.survey import survey


def cut_functions(functions: Mapping[str, Function], count: int | None) -> Programs:
    """Functions that differ only in how many of one module's results they give share its stages."""
    staged, portable = {}, {}
    done: dict[object, StagedFunction] = {}
    for name, function in sorted(functions.items(), key=lambda item: -len(item[1].outputs)):
        key = function.module, function.arguments
        if key not in done:
            progress.report("read", doing=f"cutting {name} into stages")
            done[key], programs = repeats.staged(function, count)
            portable.update(programs)
        results = done[key].results[: len(function.outputs)]
        own = done[key].replace(
            outputs=function.outputs,
            results=results,
            cache=function.cache,
            lengths=function.lengths,
        )
        staged[name] = _in_place(own, portable)
    staged = {name: staged[name] for name in functions}
    used = (stage.program for function in staged.values() for stage in function.stages)
    return survey(staged, {key: portable[key] for key in used})


def _in_place(function: StagedFunction, portable: dict[str, bytes]) -> StagedFunction:
    """With the programs that update a cache replaced by ones that reuse its memory."""
    from hloflow.ir import mlir
    from hloflow.ir.rewrite import edges

    keys: dict[object, str] = {}
    stages = []
    for stage in function.stages:
        updates = function.updates(stage)
        use = stage.program, tuple(updates.items())
        if updates and use not in keys:
            with mlir.parsed(portable[stage.program]) as module:
                edges.donate(module, updates)
                program = mlir.to_portable(module)
            keys[use] = digests.digest(program)[:32]
            portable[keys[use]] = program
        stages.append(stage.replace(program=keys.get(use, stage.program)))
    return function.replace(stages=tuple(stages))
