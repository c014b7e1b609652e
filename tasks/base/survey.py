"""Looking inside programs that are already cut. This loads MLIR, so it runs in a child process."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.base.model import Programs

_ACCELERATOR_KERNEL = re.compile(
    rb"tpu_custom_call|mosaic_gpu|triton_kernel_call|__gpu\$xla\.gpu\.triton"
)


def compute_precision(programs: Iterable[bytes]) -> str | None:
    """The half-precision type that they compute in, if any.

    Ask before weights are packed: the type of a scale says nothing of what a model computes in.
    """
    from hloflow.ir import mlir
    from hloflow.ir.rewrite import retype

    halves = set()
    for program in programs:
        with mlir.parsed(program) as module:
            halves.add(retype.half_type(module))
    return min(filter(None, halves), default=None)  # bfloat16 sorts first, and is coarser.


def survey(
    functions: Mapping[str, StagedFunction], portable: Mapping[str, bytes], precision: str | None
) -> Programs:
    """What planning needs to know about them."""
    from hloflow.ir import effects, graph, mlir
    from hloflow.ir.rewrite import weight_products
    from hloflow.ir.shard import shardings

    working, partitions, splits, in_place = {}, 1, {}, {}
    for key, program in portable.items():
        with mlir.parsed(program) as module:
            partitions = max(partitions, shardings.partitions(module))
            splits[key] = shardings.argument_splits(module)
            working[key] = graph.working_bytes(module)
            taken = enumerate(mlir.main_block(module).arguments)
            in_place[key] = frozenset(n for n, v in taken if weight_products.is_used_in_place(v))
    # Bytecode keeps its strings as they are, the names of custom calls among them.
    found = (name for p in portable.values() for name in _ACCELERATOR_KERNEL.findall(p))
    kernels = tuple(sorted({name.decode() for name in found}))
    staged = effects.of_stages(functions, portable)
    return Programs(
        functions, portable, precision, working, kernels, staged, partitions, splits, in_place
    )
