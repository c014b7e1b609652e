"""transformers as the reference. This file imports no framework until it is asked a question."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hloflow.spec.dtypes import Arrays
from hloflow.spec.sizes import MIB
from hloflow.storage.checkpoints.torch import is_zip
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor
from hloflow.tasks.locate.model_folder import Source
from hloflow.tasks.model import Query, Reference
from hloflow.tasks.process.memory import uncollected
from hloflow.tasks.read.huggingface.exported import Exported
from hloflow.tasks.read.huggingface.sentence_modules import Pipeline

BLOCK_ELEMENTS = 4 * MIB
"""How much of a weight is read, cast and multiplied at a time."""


def peak_bytes(exported: Exported, stored: Mapping[str, LazyTensor], *, adapted: bool) -> int:
    """An upper bound on the memory that weights take while the reference runs.

    That is the largest weight that is needed whole, in f32 beside a copy in another type or
    layout, and the blocks in flight: as fetched, as cast, in f32, and what the allocator keeps.
    """
    block = min(exported.largest_parameter, BLOCK_ELEMENTS) * (64 if adapted else 32)
    buffers = 3 * sum(len(buffer.data) for buffer in exported.buffers)
    held = {each.file for each in stored.values() if isinstance(each, RawTensor)}
    # PyTorch can't map its format of before 1.6, so it loads such a file whole.
    unmapped = sum(f.size for f in held if not f.url.endswith(".safetensors") and not is_zip(f))
    return 8 * exported.largest_whole + block + buffers + unmapped


@dataclass(frozen=True)
class TransformersReference(Reference):
    """The model as `from_pretrained` loads it, with each weight read only while it is in use."""

    source: Source
    config: Mapping[str, Any] = field(repr=False)
    dtype: str
    """The type that the model computes in."""
    cast_to: str | None
    """The type that every weight is rounded to, if they don't ship as they are stored."""
    layers: tuple[str, ...]
    weights: tuple[str, ...]
    """The checkpoint's keys that `checksums` reports."""
    buffers: tuple[str, ...]
    versions: Mapping[str, str]
    memory: int
    pipeline: Pipeline | None = None
    leave_out: tuple[str, ...] = ()
    """The adapter's keys that the user left out."""

    @property
    def description(self) -> str:
        merged = ", and the LoRA adapter merged by PyTorch" if self.source.adapter else ""
        pooled = ", and then sentence-transformers' own modules" if self.pipeline else ""
        return (
            f"transformers {self.versions['transformers']} on PyTorch {self.versions['torch']}, "
            f"loaded by from_pretrained, with eager attention{merged}{pooled}"
        )

    @property
    def peak_bytes(self) -> int:
        return self.memory

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        with uncollected():
            from hloflow.tasks.reference.huggingface.forward import answer
            from hloflow.tasks.reference.huggingface.loader import loaded

        with loaded(self) as (model, _):
            return answer(model, self.layers, queries)

    def checksums(self) -> dict[str, str]:
        from hloflow.tasks.reference.huggingface.deferred import checksum
        from hloflow.tasks.reference.huggingface.loader import loaded

        with loaded(self) as (model, stored):
            weights = {key: checksum(stored[key]) for key in self.weights if key in stored}
            return weights | {name: checksum(model.get_buffer(name)) for name in self.buffers}
