"""AWQ: a word of `qweight` holds eight rows of the weight, the even ones first."""

from __future__ import annotations

from dataclasses import dataclass

from hloflow.spec.dtypes import Array, Shape
from hloflow.storage.tensors.packed import PackedTensor, to_nibbles
from hloflow.storage.tensors.repacking import TransposedCodes, rows_in
from hloflow.tasks.sources.read.huggingface.quantised.format import (
    FLOATS,
    Format,
    Parts,
    StockParts,
    Tensor,
    absent,
)

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class _AwqRows(TransposedCodes):
    two_to_a_byte: bool

    def rewrite(self, band: Array) -> Array:
        rows = rows_in(band, 4, _NIBBLE_OF_ROW)
        return to_nibbles(rows) if self.two_to_a_byte else rows


class Awq(Format):
    ENDINGS = (".qweight", ".qzeros", ".scales")
    SIGNS, WEIGHT = (".qweight",), ".weight"
    READS = (
        *("bits", "w_bit", "group_size", "q_group_size", "version", "format", "checkpoint_format"),
        *("zero_point", "sym", "pack_dtype", "data_type", "dynamic"),
    )
    always_linear = True

    def read_settings(self) -> None:
        for name in ("bits", "w_bit"):
            self.choice(name, 4)
        for name in ("version", "format"):
            self.choice(name, "gemm")
        self.choice("checkpoint_format", "gemm", "gptq")  # transformers has written either.
        self.choice("pack_dtype", "int32")
        self.choice("data_type", "int")
        self._group = self.count("group_size", self.settings.get("group_size", 128))

    def packed(self, parts: Parts) -> PackedTensor:
        codes = parts.get(".qweight", ["int32"], None, None)
        width, height = codes.shape[0], 8 * codes.shape[1]
        group = width if self._group < 0 else min(self._group, width)
        scales = parts.get(".scales", FLOATS, count := -(-width // group), height)
        zeros = parts.get(".qzeros", ["int32"], count, height // 8)
        own = {
            "values": _AwqRows("uint8", (height, -(-width // 2)), codes, True),
            "scales": TransposedCodes(scales.dtype, (height, count), scales),
            "zeros": _AwqRows("uint8", (height, count), zeros, False),
        }
        return PackedTensor.of((height, width), "uint4", (1, group), own)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        import torch

        rows = torch.arange(start, stop, dtype=torch.int32)
        shifts = rows % 2 * 16 + rows % 8 // 2 * 4
        codes, zeros = (parts(ending)[:, rows // 8] >> shifts & 15 for ending in self.ENDINGS[:2])
        groups = torch.arange(shape[1]) // (shape[1] if self._group < 0 else self._group)
        return ((codes - zeros[groups]) * parts(".scales")[:, start:stop].float()[groups]).T

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        if self.skips(name, "modules_to_not_convert"):
            return None
        return absent(shape, "uint4", (self._group,), "float16", zeros=True)
