"""How much a reference loads at once, and the memory that its weights then need."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hloflow.spec.sizes import GIB, MIB
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.checkpoints.stock_readers import decoding_bytes
from hloflow.storage.checkpoints.torch import is_zip
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Model
from hloflow.tasks.base.origin import CheckpointOrigin, ModuleOrigin, TorchOrigin

BLOCK_ELEMENTS = 4 * MIB
"""How much of a transformers weight is read, cast and multiplied at a time."""

WHOLE_BYTES = 2 * GIB
"""The most memory that running a module whole may take."""

PIECE_BYTES = 160 * MIB
"""The weights of one piece of a module, unless a single op has more."""

# Bytes of memory for a byte of weights: to parse and compile it inline, to parse it from a decimal
# list, and to hold it beside its f32 copy and the compiler's.
_INLINE_COST, _DECIMAL_COST, _ARGUMENT_COST = 7, 24, 4


def of_checkpoint(model: Model, origin: CheckpointOrigin) -> int:
    """The largest weight that is needed whole, in f32 beside a copy in another type or layout.

    Then the blocks in flight: as fetched, as cast, in f32, and what the allocator keeps.
    """
    made = origin.adapted or origin.packed
    block = min(origin.profile.largest_parameter, BLOCK_ELEMENTS) * (64 if made else 32)
    buffers = 3 * sum(model.weights[name].nbytes for name in model.buffers)
    # PyTorch can't map its format of before 1.6, so it loads such a file whole.
    pickles = (file for file in origin.files if not file.url.endswith(".safetensors"))
    unmapped = sum(file.size for file in pickles if not is_zip(file))
    return 8 * origin.profile.largest_whole + block + buffers + unmapped


def of_torch_module(model: Model, origin: TorchOrigin) -> int:
    """The module's own weights, a checkpoint's or rounded copy, and that in f32."""
    return 2 * origin.stored_bytes + 4 * sum(math.prod(t.shape) for t in model.weights.values())


def of_module(model: Model, origin: ModuleOrigin) -> tuple[int, bool]:
    """The bytes, and whether they are those of running it whole."""
    inline = sum(
        payload.tensor.nbytes * (_DECIMAL_COST if payload.encoding == "list" else _INLINE_COST)
        for payload in origin.payloads
    )
    bound = sum(model.weights[name].nbytes for name in origin.bound)
    if (whole := origin.container.span.size + inline + _ARGUMENT_COST * bound) <= WHOLE_BYTES:
        return whole, True
    reading = max(map(decoding_bytes, origin.weights.values()), default=0)
    return max(_ARGUMENT_COST * max(PIECE_BYTES, origin.largest_whole), reading), False


def of_stages(weights: Weights[LazyTensor], functions: Iterable[StagedFunction]) -> int:
    stages = (stage for function in functions for stage in function.stages)
    running = _ARGUMENT_COST * max(weights.bytes_of(stage.arguments) for stage in stages)
    return max([running, *map(decoding_bytes, weights.values())])
