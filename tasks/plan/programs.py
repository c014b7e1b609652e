"""Cutting a model's functions. This runs in a child process, since it loads MLIR."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.read.model import Function, Programs

_HOST_CALL = re.compile(rb"xla_\w*python_\w+_callback|\b(?:send|recv|infeed|outfeed)(?=_v\d+\0)")
_ACCELERATOR_KERNEL = re.compile(
    rb"tpu_custom_call|mosaic_gpu|triton_kernel_call|__gpu\$xla\.gpu\.triton"
)


def cut_functions(functions: Mapping[str, Function], count: int | None) -> Programs:
    from hloflow.ir import cut

    staged, portable = {}, {}
    for name, function in functions.items():
        staged[name], programs = cut.cut(
            function.module,
            arguments=function.arguments,
            inputs=function.inputs,
            outputs=function.outputs,
            probes=function.probes,
            layers=function.layers,
            count=count,
        )
        portable.update(programs)
    return survey(staged, portable)


def survey(functions: Mapping[str, StagedFunction], portable: Mapping[str, bytes]) -> Programs:
    """What planning needs to know about programs that are already cut."""
    from hloflow.ir import graph, mlir, shardings, widen

    halves, working, partitions, splits = set(), 0, 1, {}
    for key, program in portable.items():
        with mlir.context():
            module = mlir.parse(program)
            partitions = max(partitions, shardings.partitions(module))
            splits[key] = shardings.argument_splits(module)
            halves.add(widen.half_type(module))
            working = max(working, graph.working_bytes(module))
    # Bytecode keeps its strings as they are, the names of custom calls among them.
    kernels, host_calls = (
        tuple(sorted({name.decode() for p in portable.values() for name in pattern.findall(p)}))
        for pattern in (_ACCELERATOR_KERNEL, _HOST_CALL)
    )
    precision = min(filter(None, halves), default=None)  # bfloat16 sorts first, and is coarser.
    return Programs(
        functions, portable, precision, working, kernels, host_calls, partitions, splits
    )
