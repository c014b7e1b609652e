"""GPTQ: a column of `qweight` is a row of the weight, with its first code in the lowest bits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hloflow.spec.dtypes import Array, Shape
from hloflow.spec.packing import Code
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import Turned, rows_in
from hloflow.tasks.read.huggingface.quantised.format import (
    FLOATS,
    Format,
    Parts,
    StockParts,
    Tensor,
    absent,
)

_ONES = {4: 0x11111111, 8: 0x01010101}
"""The first version stores a word of zero points less this, so that a 0 borrows from the next."""

_CODES: dict[int, Code] = {4: "uint4", 8: "uint8"}


@dataclass(frozen=True)
class _Zeros(Turned):
    bits: int
    more: int

    def rewrite(self, band: Array) -> Array:
        return rows_in(band.view(np.uint32) + np.uint32(self.more), self.bits)


class Gptq(Format):
    ENDINGS = (".qweight", ".qzeros", ".scales", ".g_idx")
    SIGNS, WEIGHT = (".qweight",), ".weight"
    ALWAYS_LINEAR = True

    def read_settings(self) -> None:
        self._bits = self.choice("bits", 4, 8)
        self._group = self.count("group_size", self.settings.get("group_size", 128))
        names = [name for name in ("checkpoint_format", "format") if self.settings.get(name)]
        versions = {self.choice(name, "gptq", "gptq_v2") for name in names}
        if len(versions) > 1:
            raise self.unread("a format and a checkpoint_format that disagree")
        self._first_version = versions != {"gptq_v2"}
        self.choice("is_marlin_format", False)
        self.choice("pack_dtype", "int32")
        for name in ("adapter", "rotation"):
            self.choice(name, None)

    def _sizes(self, words: int, groups: int, height: int, zero_words: int) -> tuple[int, int, int]:
        """The bits, the width and the group. `dynamic` gives some modules their own."""
        bits = 32 * zero_words // height if self.settings.get("dynamic") else self._bits
        width = 32 * words // max(bits, 1)
        group = width if self._group < 0 else self._group
        if self.settings.get("dynamic") and -(-width // group) != groups:
            group = width // groups
        return bits, width, group

    def packed(self, parts: Parts) -> PackedTensor:
        words, height = parts.get(".qweight", ["int32"], None, None).shape
        scales = parts.get(".scales", FLOATS, None, height)
        zeros = parts.get(".qzeros", ["int32"], None, None)
        count = scales.shape[0]
        bits, width, group = self._sizes(words, count, height, zeros.shape[1])
        if bits not in _CODES:
            raise self.unread(f"bits={bits} for {parts.weight}", "bits may be 4 or 8.")
        parts.get(".scales", FLOATS, -(-width // group), height)
        parts.get(".qzeros", ["int32"], count, -(-height * bits // 32))
        reordered = self.settings.get("desc_act") and count > 1
        more = _ONES[bits] * self._first_version
        own = {
            "values": Turned("uint8", (height, 4 * words), parts.tensors[".qweight"]),
            "scales": Turned(scales.dtype, (height, count), scales),
            "zeros": _Zeros("uint8", (height, count), zeros, bits, more),
            "groups": parts.get(".g_idx", ["int32"], width) if reordered else None,
        }
        return PackedTensor.of((height, width), _CODES[bits], (1, min(group, width)), own)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        import torch

        codes, zeros, scales = parts(".qweight")[:, start:stop], parts(".qzeros"), parts(".scales")
        bits, _, group = self._sizes(len(codes), len(scales), shape[0], zeros.shape[1])
        shifts, mask = torch.arange(0, 32, bits, dtype=torch.int32), 2**bits - 1
        if self._first_version:
            zeros = zeros + sum(1 << int(shift) for shift in shifts)
        zeros = (zeros[:, :, None] >> shifts & mask).flatten(1)[:, start:stop]
        codes = (codes[:, None] >> shifts[:, None] & mask).flatten(0, 1)
        groups = parts(".g_idx").long() if ".g_idx" in parts else torch.arange(shape[1]) // group
        return (scales[:, start:stop].float()[groups] * (codes - zeros[groups])).T

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        return absent(shape, _CODES[self._bits], (self._group,), "float16", zeros=True)
