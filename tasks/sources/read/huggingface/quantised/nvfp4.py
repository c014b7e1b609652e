"""NVFP4: 4-bit floats, an fp8 scale for every 16 of them, and one f32 scale for those scales."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Shape
from hloflow.storage.tensors.lazy import AbsentTensor, InlineTensor, LazyTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import Rewritten, viewed
from hloflow.tasks.sources.read.huggingface.quantised.format import Parts, Tensor, absent, fp4_book

GROUP = 16
_SCALES = 127
"""So many fp8 codes are neither negative nor NaN."""
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class _Quotients(Rewritten):
    """Each fp8 scale over one number. A product with its reciprocal would be rounded twice."""

    def rewrite(self, band: Array) -> Array:
        every = np.arange(_SCALES, dtype=np.uint8).view(dtypes.named("float8_e4m3fn").numpy)
        with np.errstate(all="ignore"):
            quotients: Array = every.astype(np.float32) / band
        return quotients


def packed(parts: Parts, values: str, outer: str, *, divides: bool) -> PackedTensor:
    """`values` and `outer` are the endings of the codes and of the scale that `divides` or not."""
    codes = parts.get(values, ["uint8"], None, None)
    height, width = codes.shape[0], 2 * codes.shape[1]
    few = (height, -(-width // GROUP))
    scales, single = parts.get("_scale", ["float8_e4m3fn"], *few), parts.get(outer, ["float32"])
    if single.nbytes != 4:
        raise parts.misfit(outer, "one number")
    inner: dict[str, LazyTensor] = {"values": viewed(scales, few, "uint8")}
    if divides:
        inner["scales"] = InlineTensor.of(np.ones((1, 1), np.float32))
        inner["book"] = _Quotients("float32", (_SCALES,), viewed(single, (1,)))
    else:
        inner["scales"] = viewed(single, (1, 1))
    own = {
        "values": codes,
        "scales": PackedTensor.of(few, "float8_e4m3fn", few, inner),
        "book": fp4_book(),
    }
    return PackedTensor.of((height, width), "uint4", (1, GROUP), own)


def by_maker(codes: Tensor, scales: Tensor) -> Tensor:
    """For the reference: rows of codes, with their scales in f32."""
    import torch

    nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(1).int()
    values = torch.tensor([*_MAGNITUDES, *(-float(each) for each in _MAGNITUDES)])[nibbles]
    return values * scales.repeat_interleave(GROUP, 1)[:, : values.shape[1]]


def planned(shape: Shape, *, divides: bool) -> PackedTensor:
    book = {"book": AbsentTensor("float32", (_SCALES,))} if divides else {}
    scales = absent(
        (*shape[:-1], -(-shape[-1] // GROUP)), "float8_e4m3fn", (-1, -1), "float32", others=book
    )
    others = {"scales": scales, "book": AbsentTensor("float32", (16,))}
    return absent(shape, "uint4", (GROUP,), "float32", others=others)
