"""NVIDIA's Model Optimizer: NVFP4 or fp8, with a weight's codes under its own name."""

from __future__ import annotations

from fnmatch import fnmatchcase

from hloflow.spec.dtypes import Shape
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.tasks.sources.read.huggingface.quantised import nvfp4
from hloflow.tasks.sources.read.huggingface.quantised.format import (
    Parts,
    StockParts,
    Tensor,
    absent,
)
from hloflow.tasks.sources.read.huggingface.quantised.fp8 import CODES, Fp8

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")


class ModelOpt(Fp8):
    ENDINGS = ("", "_scale", "_scale_2")
    READS = ("quant_algo", "quantized_layers", "config_groups", "group_size")
    """Its `config_groups` only repeat what the algorithms imply."""

    def read_settings(self) -> None:
        if not self.settings.get("quant_algo"):
            raise self.unread("no quant_algo")
        mixed = self.choice("quant_algo", *_ALGORITHMS, "mixed_precision") == "mixed_precision"
        layers = self.settings["quantized_layers"].values() if mixed else [self.settings]
        used = {self.choice("quant_algo", *_ALGORITHMS, within=layer) for layer in layers}
        for layer in layers:
            self.choice("group_size", nvfp4.GROUP, within=layer)
        self._blocks, self._divides = [], False
        self._four_bits = any("nvfp4" in algorithm for algorithm in used)
        cached = self.settings.get("kv_cache_scheme") or self.settings.get("kv_cache_quant_algo")
        self.also = ("activations",) * (used != {"w4a16_nvfp4"}) + ("the KV cache",) * bool(cached)

    def claims(self, key: str, dtype: str) -> str | None:
        return key if key.endswith(".weight") and dtype in ("uint8", *CODES) else None

    def packed(self, parts: Parts) -> PackedTensor:
        if "_scale_2" in parts or parts.tensors[""].dtype == "uint8":
            return nvfp4.packed(parts, "", "_scale_2", divides=False)
        parts.get("_scale", ["float32", "bfloat16", "float16"])
        return super().packed(parts)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        if "_scale_2" not in parts:
            return super().by_maker(parts, shape, start, stop)
        scales = parts("_scale", start, stop).float() * parts("_scale_2")
        return nvfp4.by_maker(parts("", start, stop), scales)

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        kept = self.settings.get("ignore") or self.settings.get("exclude_modules") or ()
        if any(fnmatchcase(name.removesuffix(".weight"), str(each)) for each in kept):
            return None
        if self._four_bits:
            return nvfp4.planned(shape, divides=False)
        return absent(shape, "float8_e4m3fn", (-1, -1), "float32")
