"""Cutting a model's functions. This runs in a child process, since it loads MLIR."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hloflow.spec import digests
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.read.model import Function, Programs

_ACCELERATOR_KERNEL = re.compile(
    rb"tpu_custom_call|mosaic_gpu|triton_kernel_call|__gpu\$xla\.gpu\.triton"
)


def cut_functions(functions: Mapping[str, Function], count: int | None) -> Programs:
    """Functions that differ only in how many of one module's results they give share its stages."""
    from hloflow.ir import cut

    staged, portable = {}, {}
    done: dict[object, StagedFunction] = {}
    for name, function in sorted(functions.items(), key=lambda item: -len(item[1].outputs)):
        key = function.module, function.arguments
        if key not in done:
            done[key], programs = cut.cut(
                function.module,
                arguments=function.arguments,
                inputs=function.inputs,
                outputs=function.outputs,
                probes=function.probes,
                layers=function.layers,
                count=count,
            )
            portable.update(programs)
        own = {
            "outputs": function.outputs,
            "results": done[key].results[: len(function.outputs)],
            "cache": function.cache,
            "lengths": function.lengths,
        }
        staged[name] = _in_place(done[key].model_copy(update=own), portable)
    staged = {name: staged[name] for name in functions}
    used = (stage.program for function in staged.values() for stage in function.stages)
    return survey(staged, {key: portable[key] for key in used})


def _in_place(function: StagedFunction, portable: dict[str, bytes]) -> StagedFunction:
    """With the programs that update a cache replaced by ones that reuse its memory."""
    from hloflow.ir import donation, mlir

    keys: dict[object, str] = {}
    stages = []
    for stage in function.stages:
        updates = function.updates(stage)
        use = stage.program, tuple(updates.items())
        if updates and use not in keys:
            with mlir.context():
                module = mlir.parse(portable[stage.program])
                donation.donate(module, updates)
                program = mlir.to_portable(module)
            keys[use] = digests.digest(program)[:32]
            portable[keys[use]] = program
        stages.append(stage.model_copy(update={"program": keys.get(use, stage.program)}))
    return function.model_copy(update={"stages": tuple(stages)})


def survey(functions: Mapping[str, StagedFunction], portable: Mapping[str, bytes]) -> Programs:
    """What planning needs to know about programs that are already cut."""
    from hloflow.ir import effects, graph, mlir, shardings, widen

    halves, working, partitions, splits = set(), 0, 1, {}
    for key, program in portable.items():
        with mlir.context():
            module = mlir.parse(program)
            partitions = max(partitions, shardings.partitions(module))
            splits[key] = shardings.argument_splits(module)
            halves.add(widen.half_type(module))
            working = max(working, graph.working_bytes(module))
    # Bytecode keeps its strings as they are, the names of custom calls among them.
    found = (name for p in portable.values() for name in _ACCELERATOR_KERNEL.findall(p))
    kernels = tuple(sorted({name.decode() for name in found}))
    staged = effects.of_stages(functions, portable)
    precision = min(filter(None, halves), default=None)  # bfloat16 sorts first, and is coarser.
    return Programs(functions, portable, precision, working, kernels, staged, partitions, splits)
