"""fp8 weights beside their scales, as DeepSeek, Qwen, Meta, Mistral and GPTQModel write them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hloflow.spec.dtypes import Array, Shape
from hloflow.spec.packing import Code, blocks_of
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import Rewritten, viewed
from hloflow.tasks.sources.read.huggingface.quantised.format import (
    FLOATS,
    Format,
    Parts,
    StockParts,
    Tensor,
    absent,
    by_blocks,
    maker_block,
    maker_floats,
)

CODES: dict[str, Code] = {
    "float8_e4m3fn": "float8_e4m3fn",
    "float8_e4m3fnuz": "float8_e4m3fnuz",
    "float8_e5m2": "float8_e5m2",
}
_EXPONENTS = ("uint8", "float8_e8m0fnu")


@dataclass(frozen=True)
class _Reciprocals(Rewritten):
    def rewrite(self, band: Array) -> Array:
        with np.errstate(all="ignore"):
            return 1 / band.astype(np.float32)


class Fp8(Format):
    ENDINGS: ClassVar[tuple[str, ...]] = ("", "_scale_inv", "_scale")
    """Only GPTQModel divides by `weight_scale_inv`. Despite its name, the others multiply."""
    READS: ClassVar[tuple[str, ...]] = (
        *("weight_block_size", "expert_dtype", "store_dtype", "fmt", "scale_fmt"),
        *("weight_per_tensor", "act_per_tensor", "is_checkpoint_fp8_serialized"),
        *("weight_scale_semantics", "weight_scale_method", "bits", "group_size", "sym"),
        *("format", "checkpoint_format", "pack_dtype", "dynamic"),
    )

    def read_settings(self) -> None:
        self.choice("expert_dtype", "fp8")
        self.choice("store_dtype", "fp8")
        self.choice("scale_fmt", "float", "ue8m0")
        self._blocks: list[Shape] = []
        for own in (self.settings, *self.overrides().values()):
            self.choice("bits", 8, within=own)
            self.choice("weight_scale_semantics", "inverse", within=own)
            self.choice("weight_scale_method", "row", "tensor", "block", within=own)
            if (block := own.get("weight_block_size")) is not None:
                if not isinstance(block, list) or len(block) != 2:
                    raise self.unread(f"weight_block_size={block}", "It should be two sizes.")
                self._blocks.append(tuple(self.count("weight_block_size", n) for n in block))
        signs = ("weight_scale_semantics", "weight_scale_method")
        self._divides = self.always_linear = any(map(self.settings.get, signs))
        cached = self.settings.get("kv_cache_scheme")
        self.also = ("activations",) * (not self._divides) + ("the KV cache",) * bool(cached)

    def claims(self, key: str, dtype: str) -> str | None:
        return key if dtype in CODES else None

    def packed(self, parts: Parts) -> PackedTensor:
        ending = "_scale" if "_scale" in parts else "_scale_inv"
        if ending == "_scale" and "_scale_inv" in parts:
            raise parts.misfit("_scale", "only one of that and weight_scale_inv")
        codes, scales = parts.get("", list(CODES)), parts.get(ending, (*FLOATS, *_EXPONENTS))
        if len(codes.shape) not in (2, 3):
            raise parts.misfit("", "a matrix, or a stack of them")
        block = parts.block(ending, codes.shape, self._blocks)
        dtype = "uint8" if scales.dtype in _EXPONENTS else scales.dtype
        own = {
            "values": viewed(codes, codes.shape, "uint8"),
            "scales": viewed(scales, blocks_of(codes.shape, block), dtype),
        }
        if self._divides:
            parts.get("_scale_inv", FLOATS)
            own["scales"] = _Reciprocals("float32", own["scales"].shape, own["scales"])
        return PackedTensor.of(codes.shape, CODES[codes.dtype], block, own)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        scales = parts("_scale" if "_scale" in parts else "_scale_inv")
        scales = scales if scales.is_floating_point() else (scales.float() - 127).exp2()
        # A bundle holds the reciprocal, and a quotient may differ from that product in one bit.
        scales = scales.float().reciprocal() if self._divides else scales
        block = maker_block(shape, scales, self._blocks)
        made = maker_floats(parts("", start, stop))
        blocks, scales = by_blocks(made, scales, shape, block, start)
        blocks *= scales
        return made

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        if self.skips(name, "modules_to_not_convert") or self.skips(name, "ignored_layers"):
            return None
        by_rows = self.settings.get("weight_scale_method") == "row"
        whole = (1 if by_rows or self.settings["quant_method"] == "fbgemm_fp8" else -1, -1)
        return absent(shape, "float8_e4m3fn", next(iter(self._blocks), whole), "float32")
