"""gpt-oss's experts: 4-bit floats, with a power of two for every 32 of them."""

from __future__ import annotations

from hloflow.spec.dtypes import Shape
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import viewed
from hloflow.tasks.sources.read.huggingface.quantised.format import (
    Format,
    Parts,
    StockParts,
    Tensor,
    absent,
    fp4_book,
)

_BLOCK, _ORDER = (1, 1, 32), (0, 2, 1)
"""The model holds each expert's matrix transposed."""


class Mxfp4(Format):
    ENDINGS = ("_blocks", "_scales")
    SIGNS = ("_blocks",)

    def packed(self, parts: Parts) -> PackedTensor:
        codes = parts.get("_blocks", ["uint8"], None, None, None, 16)
        experts, height, groups, _ = codes.shape
        own = {
            "values": viewed(codes, (experts, height, 16 * groups)),
            "scales": parts.get("_scales", ["uint8"], experts, height, groups),
            "book": fp4_book(),
        }
        shape, grid = (experts, 32 * groups, height), (experts, height, 32 * groups)
        return PackedTensor.of(shape, "uint4", _BLOCK, own, grid=grid, order=_ORDER)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        import torch
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        own = parts("_blocks", start, stop), parts("_scales", start, stop)
        return convert_moe_packed_tensors(*own, dtype=torch.float32)

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        if len(shape) != 3 or self.skips(name, "modules_to_not_convert"):
            return None
        grid = tuple(shape[axis] for axis in _ORDER)
        return absent(
            shape, "uint4", _BLOCK, "uint8", grid=grid, order=_ORDER, others={"book": fp4_book()}
        )
