"""fp8 weights beside their scales, as DeepSeek, Qwen, Meta and Mistral publish them."""

from __future__ import annotations

from hloflow.spec.dtypes import Shape
from hloflow.spec.packing import Code, blocks_of
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import viewed
from hloflow.tasks.read.huggingface.quantised.format import (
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


class Fp8(Format):
    ENDINGS = ("", "_scale_inv", "_scale")
    """Despite its name, `weight_scale_inv` is multiplied by."""

    def read_settings(self) -> None:
        self.choice("expert_dtype", "fp8")
        block = self.settings.get("weight_block_size")
        if block is not None and (not isinstance(block, list) or len(block) != 2):
            raise self.unread(f"weight_block_size={block}", "It should be two sizes.")
        self._blocks = [tuple(self.count("weight_block_size", n) for n in block)] if block else []
        cached = self.settings.get("kv_cache_scheme")
        self.also = ("activations", "the KV cache") if cached else ("activations",)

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
        return PackedTensor.of(codes.shape, CODES[codes.dtype], block, own)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        scales = parts("_scale" if "_scale" in parts else "_scale_inv")
        scales = scales if scales.is_floating_point() else (scales.float() - 127).exp2()
        block = maker_block(shape, scales, self._blocks)
        made = maker_floats(parts("", start, stop))
        blocks, scales = by_blocks(made, scales, shape, block, start)
        blocks *= scales
        return made

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        if self.skips(name, "modules_to_not_convert") or self.skips(name, "ignored_layers"):
            return None
        whole = (1 if self.settings["quant_method"] == "fbgemm_fp8" else -1, -1)
        return absent(shape, "float8_e4m3fn", next(iter(self._blocks), whole), "float32")
