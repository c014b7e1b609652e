"""The most anonymous memory that each kind of task takes. Pure arithmetic.

The fixed figures are measured peaks, rounded up; a test holds real use under the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hloflow.runtime.targets.target import find_targets
from hloflow.spec import dtypes
from hloflow.spec.errors import DoesNotFitError
from hloflow.spec.options import Options
from hloflow.spec.signature import TOKEN, Record, TensorSpec
from hloflow.spec.sizes import MIB, format_size
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.model import Programs, Reference, StoredValues

DRIVER_BYTES = 700 * MIB
"""The command itself, with Dask's scheduler and a temporary Prefect server."""

WORKER_BYTES = 180 * MIB
"""A worker that has imported Prefect and Dask."""

STREAM_BYTES = 128 * MIB
"""Buffers, an object store's parts among them. It doesn't depend on any tensor's size."""

_COMPILER_BYTES = {"cpu": 300 * MIB, "tpu": 900 * MIB, "cuda": 700 * MIB}
_FRAMEWORK_BYTES = 700 * MIB
_PER_PROGRAM_BYTE = 400

_ADVICE = {
    "reference": "lower --batch or --seq-len, or pass --no-validate",
    "validate": "cut smaller with --stages, lower --batch or --seq-len, or pass --no-validate",
}


class Projection(Record):
    task_bytes: dict[str, int]
    """For each step, what one task of it adds to its worker."""
    disk_bytes: int

    @property
    def worker_bytes(self) -> int:
        return WORKER_BYTES + max(self.task_bytes.values())

    def total_bytes(self, workers: int) -> int:
        """For a local cluster: the driver, and every worker at its own worst."""
        largest = max(self.task_bytes.values())
        # One task at a time validates; the reference is taken before, by a child that may linger.
        others = [size for step, size in self.task_bytes.items() if step not in _ADVICE]
        beside = max(*others, _FRAMEWORK_BYTES)
        busy = max(largest, beside) + (workers - 1) * beside
        return DRIVER_BYTES + workers * (WORKER_BYTES + STREAM_BYTES) + busy

    def require_memory(self, limit: int) -> None:
        step = max(self.task_bytes, key=self.task_bytes.__getitem__)
        if self.worker_bytes > limit:
            advice = f", or {_ADVICE[step]}" if step in _ADVICE else ""
            raise DoesNotFitError(
                f"the {step} step needs {format_size(self.worker_bytes)} of memory in one worker, "
                f"and a worker has {format_size(limit)}",
                f"Raise --memory-limit (with fewer --workers, if need be){advice}.",
                needed_bytes=self.worker_bytes,
                available_bytes=limit,
            )


def idle_child_bytes(memory_limit: int, *, framework: bool = True) -> int:
    """The most that a worker's waiting child may hold and still be kept for the next task."""
    return min(_FRAMEWORK_BYTES if framework else _COMPILER_BYTES["cpu"], max(memory_limit // 4, 1))


def _wide_bytes(specs: Iterable[TensorSpec]) -> int:
    """Their size once half precision is widened."""
    return sum(
        dtypes.byte_size("float32" if s.dtype in dtypes.HALF_PRECISION else s.dtype, s.static_shape)
        for s in specs
        if s.dtype != TOKEN and s.static_shape is not None
    )


def project(
    programs: Programs,
    weights: Mapping[str, LazyTensor],
    reference: Reference | StoredValues | None,
    options: Options,
) -> Projection:
    stages = [stage for function in programs.functions.values() for stage in function.stages]
    targets = find_targets(options.target)
    code = _PER_PROGRAM_BYTE * max(map(len, programs.portable.values()))
    tasks = {"stream": STREAM_BYTES}
    if targets:
        tasks["compile"] = code + max(_COMPILER_BYTES[target.platform] for target in targets)
    disk = sum(tensor.nbytes for tensor in weights.values())
    disk += len(programs.portable) * len(targets) * MIB

    if not options.no_validate:
        runs = (3 if options.inputs else 2) * (2 if programs.precision else 1)
        # `forward`'s values serve `prefill` and `decode` too, and one KV cache is held at a time.
        cache = {s for f in programs.functions.values() for s in f.outputs if s.name in f.cache}
        asked = (stage for f in programs.functions.values() if not f.cache for stage in f.stages)
        kept = runs * _wide_bytes(s for stage in asked for s in stage.outputs if s not in cache)
        working = programs.working_bytes + 4 * max(_wide_bytes(stage.outputs) for stage in stages)
        # A half-precision weight is held in f32 too, for the logic check.
        copies = (2 if programs.precision else 0) + 1
        held = copies * max(Weights(weights).bytes_of(stage.arguments) for stage in stages)
        tasks["validate"] = _FRAMEWORK_BYTES + code + kept + working + held + _wide_bytes(cache)
        if isinstance(reference, Reference):
            tasks["reference"] = _FRAMEWORK_BYTES + reference.peak_bytes + 2 * kept + runs * working
        disk += kept
    return Projection(task_bytes=tasks, disk_bytes=disk)
