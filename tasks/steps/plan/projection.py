"""The most anonymous memory that each kind of task takes.

The fixed figures are measured peaks, rounded up; a test holds real use under the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hloflow.runtime.targets.target import find_targets
from hloflow.spec import dtypes
from hloflow.spec.errors import DoesNotFitError
from hloflow.spec.generation import IDS, context_length, long_steps
from hloflow.spec.options import Options
from hloflow.spec.signature import Record, TensorSpec
from hloflow.spec.sizes import MIB, format_size
from hloflow.spec.wiring import Stage, all_stages, as_checked
from hloflow.storage.checkpoints.stock_readers import decoding_bytes
from hloflow.storage.formats.tensor_files import read_arrays
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Programs, Reference, StoredValues
from hloflow.tasks.steps.plan.spans import LARGEST_BYTES, divide
from hloflow.tasks.steps.quantise.quantising import STATISTICS_BYTES, Quantising

DRIVER_BYTES = 400 * MIB
"""The command itself, with Dask's scheduler and a temporary Prefect server."""

WORKER_BYTES = 180 * MIB
"""A worker that has imported Prefect and Dask."""

STREAM_BYTES = 128 * MIB
"""Buffers, an object store's parts among them. It doesn't depend on any tensor's size."""

LOGITS_BYTES = 128 * MIB
"""How many of the original's logits are held while a bundle is compared with it."""

_COMPILER_BYTES = {"cpu": 300 * MIB, "tpu": 900 * MIB, "cuda": 700 * MIB}
_FRAMEWORK_BYTES, _CHECKER_BYTES = 550 * MIB, 500 * MIB
_PYTORCH_BYTES = 300 * MIB
"""What PyTorch and transformers hold in a child that has imported JAX too."""
_IDLE_BYTES = 700 * MIB
_PER_PROGRAM_BYTE = 400

_ADVICE = {
    "reference": "lower --batch or --seq-len, or pass --no-validate",
    "validate": "cut smaller with --stages, lower --batch or --seq-len, or pass --no-validate",
}


class Projection(Record):
    task_bytes: dict[str, int]
    """For each step, what one task of it adds to its worker."""
    disk_bytes: int
    temporary_bytes: int = 0
    """What the reference's worker needs in TMPDIR, to unpack stacked weights."""
    whole_loops: tuple[str, ...] = ()
    framework_bytes: int = 0
    """What a child that has run the source still holds, if it goes on to check the bundle."""

    @property
    def worker_bytes(self) -> int:
        held = {"validate": self.framework_bytes}
        return WORKER_BYTES + max(n + held.get(step, 0) for step, n in self.task_bytes.items())

    def total_bytes(self, workers: int) -> int:
        """For a local cluster: the driver, and every worker at its own worst."""
        busy = max(_FRAMEWORK_BYTES, self.worker_bytes - WORKER_BYTES)  # A reader's child lingers.
        return DRIVER_BYTES + workers * (WORKER_BYTES + STREAM_BYTES + busy)

    def require_memory(self, limit: int) -> None:
        step = max(self.task_bytes, key=self.task_bytes.__getitem__)
        if self.worker_bytes > limit:
            advice = f", or {_ADVICE[step]}" if step in _ADVICE and not self.whole_loops else ""
            raise DoesNotFitError(
                f"the {step} step needs {format_size(self.worker_bytes)} of memory in one worker, "
                f"and a worker has {format_size(limit)}",
                f"Raise --memory-limit (with fewer --workers, if need be){advice}.",
                *self.whole_loops,
                needed_bytes=self.worker_bytes,
                available_bytes=limit,
            )


def idle_child_bytes(memory_limit: int, *, framework: bool = True) -> int:
    """The most that a worker's waiting child may hold and still be kept for the next task."""
    return min(_IDLE_BYTES if framework else _COMPILER_BYTES["cpu"], max(memory_limit // 4, 1))


def _wide_bytes(specs: Iterable[TensorSpec]) -> int:
    """Their size once half precision is widened."""
    fixed = (spec for spec in specs if spec.static_shape is not None)
    return sum(spec.nbytes * (2 if spec.dtype in dtypes.HALF_PRECISION else 1) for spec in fixed)


def project(
    programs: Programs,
    weights: Mapping[str, LazyTensor],
    reference: Reference | StoredValues | None,
    options: Options,
    packed: bool,
    quantising: Quantising | None,
) -> Projection:
    """Each part of the functions is validated by tasks of its own, so the largest counts."""
    first, *others = (
        _project(replace(programs, functions=part), weights, reference, options, packed, quantising)
        for part in as_checked(programs.functions)
        if not next(iter(part.values())).size_of
    )
    every = first, *others
    return first.replace(
        task_bytes={step: max(p.task_bytes[step] for p in every) for step in first.task_bytes},
        disk_bytes=max(each.disk_bytes for each in every),
    )


def _project(
    programs: Programs,
    weights: Mapping[str, LazyTensor],
    reference: Reference | StoredValues | None,
    options: Options,
    packed: bool,
    quantising: Quantising | None,
) -> Projection:
    stages = all_stages(programs.functions)
    targets = find_targets(options.target)
    code = _PER_PROGRAM_BYTE * max(map(len, programs.portable.values()))
    tasks = {"stream": STREAM_BYTES + max(map(decoding_bytes, weights.values()), default=0)}
    if targets:
        tasks["compile"] = code + max(_COMPILER_BYTES[target.platform] for target in targets)
    disk = sum(tensor.nbytes for tensor in weights.values())
    disk += len(programs.portable) * len(targets) * MIB

    if quantising:
        disk += quantising.scratch_bytes
        tasks["quantise"] = _quantising_bytes(programs, quantising)

    if not options.no_validate:
        main = next(iter(programs.functions.values()))
        cases = 3 if options.inputs else 2
        runs = cases * (2 if programs.precision else 1)
        cache = {s for f in programs.functions.values() for s in f.outputs if s.name in f.carried}
        late, whole = _long_bytes(programs, options)

        def made(numbers: Iterable[int], cached: bool = False) -> int:
            outputs = (spec for number in numbers for spec in main.stages[number].outputs)
            return _wide_bytes(spec for spec in outputs if (spec in cache) == cached)

        spans = legs = [list(range(len(main.stages)))]
        if isinstance(reference, Reference):
            divided = divide(programs.functions, Weights(weights), reference, LARGEST_BYTES)
            spans = [list(span.stages) for span in divided]
            by_leg = itertools.groupby(divided, lambda span: span.leg)
            legs = [[n for span in own for n in span.stages] for _, own in by_leg]
        working = programs.working_bytes() + 4 * max(_wide_bytes(stage.outputs) for stage in stages)
        # The values of two spans are held, one of them twice as it is unpacked.
        kept = max(3 * runs * made(span) // 2 + 2 * made(span, cached=True) for span in spans)
        # A split program decodes its weights whole, and a byte may become two f32 values.
        decoded = 8 if packed and programs.partitions > 1 else 0
        held = max(
            _copied_bytes(stage, Weights(weights), programs, reference, options)
            + decoded * Weights(weights).bytes_of(stage.arguments)
            for stage in stages
        )
        tasks["validate"] = _CHECKER_BYTES + code + kept + working + held + late + whole
        if isinstance(reference, Reference):
            # The cases may go through as one batch, but the precisions take turns.
            answers = runs * max(map(made, legs)) + cases * programs.working_bytes(main)
            tasks["reference"] = _FRAMEWORK_BYTES + reference.peak_bytes + answers + late + whole
            if options.compares and reference.original:  # Both run in one process.
                both = _CHECKER_BYTES + _FRAMEWORK_BYTES + reference.peak_bytes + 2 * LOGITS_BYTES
                tasks["validate"] = max(tasks["validate"], both)
        disk += runs * made(range(len(main.stages)))
    unpacked = reference.unpacked_bytes if isinstance(reference, Reference) else 0
    temporary = 0 if options.no_validate else unpacked
    return Projection(
        task_bytes=tasks,
        disk_bytes=disk,
        temporary_bytes=temporary,
        framework_bytes=_PYTORCH_BYTES
        * bool(isinstance(reference, Reference) and reference.layers),
    )


def _quantising_bytes(programs: Programs, quantising: Quantising) -> int:
    weights, calibration = Weights(quantising.weights), quantising.calibration
    # A weight whose rows don't lie together is turned in memory.
    turned = (
        weights[n] for n, p in quantising.packings.items() if list(p.order) != sorted(p.order)
    )
    needed = STREAM_BYTES + 4 * max((tensor.nbytes for tensor in turned), default=0)
    if not calibration:
        return needed
    stage = max(weights.bytes_of(stage.arguments) for stage in calibration.function.stages)
    return needed + _CHECKER_BYTES + 3 * stage + min(16 * stage, 2 * STATISTICS_BYTES)


def _long_bytes(programs: Programs, options: Options) -> tuple[int, int]:
    """For a late case, one layer's cache, copied for each head. For a long text, all of it."""
    if not (steps := long_steps(programs.functions)):
        return 0, 0
    longest = programs.functions[steps[-1].name]
    cache = _wide_bytes(spec for spec in longest.outputs if spec.name in longest.carried)
    context = context_length(programs.functions) or 1
    tokens = context if options.whole_length else min(_given_tokens(options), context)
    stored = next(iter(programs.functions.values())).inputs[0].shape[-1] or 0
    # The runtime takes the shortest cache that holds the text.
    slots = min(step.slots for step in steps if step.slots >= tokens)
    whole = 2 * cache * slots // context + programs.working_bytes() if tokens > stored else 0
    return programs.working_bytes(longest) + 6 * cache // len(longest.carried), whole


def _given_tokens(options: Options) -> int:
    ids = read_arrays(options.inputs).get(IDS) if options.inputs else None
    return int(ids.shape[-1]) if ids is not None and ids.ndim else 0


def _copied_bytes(
    stage: Stage,
    weights: Weights[LazyTensor],
    programs: Programs,
    reference: Reference | StoredValues | None,
    options: Options,
) -> int:
    """How much of a stage's weights may be in memory of our own, and not only mapped."""
    # Our lowering of a bf16 checkpoint has only products that take a weight where it lies.
    lowered = isinstance(reference, Reference) and reference.layers and programs.partitions == 1
    in_place = not programs.precision or (lowered and programs.precision == "bfloat16")
    total = 0
    for position, weight in stage.weights.items():
        read = options.store != "safetensors" or weight.index is not None or programs.partitions > 1
        size = weights.bytes_of([weight])
        read |= bool(weight.count) and not options.shard_holds(size)
        widened = not in_place and position not in programs.in_place[stage.program]
        total += (read + 2 * widened) * size
    return total
