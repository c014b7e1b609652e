"""GPTQ: a column of `qweight` is a row of the weight, with its first code in the lowest bits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hloflow.spec.dtypes import Array, Shape
from hloflow.spec.errors import InputError
from hloflow.spec.packing import Code
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import TransposedCodes, rows_in
from hloflow.tasks.sources.read.huggingface.quantised.format import (
    FLOATS,
    Format,
    Parts,
    StockParts,
    Tensor,
    absent,
    maker_groups,
)

_ONES = {4: 0x11111111, 8: 0x01010101}
"""The first version stores a word of zero points less this, so that a 0 borrows from the next."""

_BY_OWN_BITS = (7, 3, 2)
"""Earlier releases of GPTQModel subtracted the ones of the config's bits, whatever the module's."""

_CODES: dict[int, Code] = {4: "uint4", 8: "uint8"}


@dataclass(frozen=True)
class _GptqZeros(TransposedCodes):
    bits: int
    more: int

    def rewrite(self, band: Array) -> Array:
        return rows_in(band.view(np.uint32) + np.uint32(self.more), self.bits)


@dataclass(frozen=True)
class _SymmetricZeros(LazyTensor):
    """Symmetric zero points. Writers store them in either version, whichever their config names."""

    stored: LazyTensor
    bits: int
    name: str

    def chunks(self) -> Iterator[memoryview]:
        middle, words = 2 ** (self.bits - 1), self.stored.read().view(np.uint32)
        full = words[:, : self.shape[0] * self.bits // 32]
        if not np.isin(full, [middle * _ONES[self.bits] - n for n in (0, *_ONES.values())]).all():
            raise InputError(
                f"{self.name} holds zero points other than {middle}, and the quantization_config "
                "says that they are symmetric",
                "If the model was quantised with sym=False, set sym to false in config.json.",
            )
        yield as_bytes(np.full(self.shape, middle, np.uint8))


class Gptq(Format):
    ENDINGS = (".qweight", ".qzeros", ".scales", ".g_idx")
    SIGNS, WEIGHT = (".qweight",), ".weight"
    READS = (
        *("bits", "group_size", "desc_act", "sym", "dynamic", "format", "checkpoint_format"),
        *("is_marlin_format", "pack_dtype", "data_type", "packing_format"),
    )
    always_linear = True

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
        self.choice("data_type", "int", "int_sym", "int_asym")
        self.choice("packing_format", "auto_round:auto_gptq", "auto_gptq")
        self._mixed = bool(self.settings.get("dynamic") or self.settings.get("lm_head"))
        writer = re.search(r"gptqmodel:(\d+)\.(\d+)\.?(\d*)", str(self.settings.get("meta")))
        self._early = bool(writer and tuple(int(n or 0) for n in writer.groups()) < _BY_OWN_BITS)
        quantised = self.settings.get("activation") or (self.settings.get("act_bits") or 16) < 16
        self.also = ("activations",) * bool(quantised)

    def _sizes(self, words: int, groups: int, height: int, zero_words: int) -> tuple[int, int, int]:
        """The bits, the width and the group. Some modules, or the head, may have their own."""
        bits = 32 * zero_words // height if self._mixed else self._bits
        width = 32 * words // max(bits, 1)
        group = width if self._group < 0 else self._group
        if self._mixed and -(-width // group) != groups:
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
        settings = self.own_settings(parts.stem)
        reordered = settings.get("desc_act") and count > 1
        points: LazyTensor
        if settings.get("sym"):
            points = _SymmetricZeros("uint8", (height, count), zeros, bits, f"{parts.stem}.qzeros")
        else:
            more = _ONES[self._bits if self._early else bits] * self._first_version
            points = _GptqZeros("uint8", (height, count), zeros, bits, more)
        own = {
            "values": TransposedCodes("uint8", (height, 4 * words), parts.tensors[".qweight"]),
            "scales": TransposedCodes(scales.dtype, (height, count), scales),
            "zeros": points,
            "groups": parts.groups(".g_idx", width) if reordered else None,
        }
        return PackedTensor.of((height, width), _CODES[bits], (1, min(group, width)), own)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        import torch

        codes, zeros, scales = parts(".qweight")[:, start:stop], parts(".qzeros"), parts(".scales")
        bits, _, group = self._sizes(len(codes), len(scales), shape[0], zeros.shape[1])
        shifts, mask = torch.arange(0, 32, bits, dtype=torch.int32), 2**bits - 1
        if self._first_version:
            zeros = zeros + sum(1 << n for n in range(0, 32, self._bits if self._early else bits))
        zeros = (zeros[:, :, None] >> shifts & mask).flatten(1)[:, start:stop]
        if self.own_settings(parts.stem).get("sym"):  # As Marlin's kernels, which don't read them.
            zeros = torch.full_like(zeros, (mask + 1) // 2)
        codes = (codes[:, None] >> shifts[:, None] & mask).flatten(0, 1)
        groups = maker_groups(parts, ".g_idx") if len(scales) > 1 else None
        groups = torch.arange(shape[1]) // group if groups is None else groups
        return (scales[:, start:stop].float()[groups] * (codes - zeros[groups])).T

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        return absent(shape, _CODES[self._bits], (self._group,), "float16", zeros=True)
