"""compressed-tensors, as LLM Compressor writes it: integers packed into words, int8, fp8, NVFP4."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hloflow.spec.dtypes import Array, Shape
from hloflow.spec.packing import Code, blocks_of
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import Rewritten, rows_in, viewed
from hloflow.tasks.sources.read.huggingface.quantised import fp8, nvfp4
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
    maker_groups,
)
from hloflow.tasks.sources.read.huggingface.quantised.settings import unknown

_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
)
_OF_A_GROUP = ("targets", "weights", "input_activations", "output_activations", "format")
_OF_WEIGHTS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    *("zp_dtype", "dynamic"),
)
_BY_GROUP = (True, "group", "dynamic")
"""The values of `actorder` that leave each column's group in `weight_g_idx`."""
_UNPACKED: dict[str, Code] = {"int8": "int8", **fp8.CODES}


@dataclass(frozen=True)
class _PackedZeros(Rewritten):
    """A word holds the zero points of several rows."""

    bits: int

    def rewrite(self, band: Array) -> Array:
        return rows_in(band, self.bits)


class CompressedTensors(Format):
    ENDINGS = ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx", "_global_scale")
    READS = ("config_groups", "format", "quantization_status", "sparsity_config", "version")

    def read_settings(self) -> None:
        self.choice("quantization_status", "compressed", "frozen")
        self.choice("format", *_LAYOUTS, "mixed-precision")
        self.choice("format", "dense", within=self.settings.get("sparsity_config") or {})
        for name in ("transform_config", "moe_sparsity_config"):
            if self.settings.get(name):
                raise self.unread(f"a {name}")
        groups = list(self.settings["config_groups"].values())
        self._groups = groups
        self._schemes = [group["weights"] for group in groups if group.get("weights")]
        for group in groups:
            self.choice("format", *_LAYOUTS, within=group)
        self._blocks = [self._block(scheme) for scheme in self._schemes]
        moving = any(g.get("input_activations") or g.get("output_activations") for g in groups)
        others = {"activations": moving, "the KV cache": self.settings.get("kv_cache_scheme")}
        self.also = tuple(name for name, quantised in others.items() if quantised)

    def unknown_settings(self) -> Iterator[str]:
        yield from super().unknown_settings()
        for group in self._groups:
            yield from unknown(group, _OF_A_GROUP)
            yield from unknown(group.get("weights") or {}, _OF_WEIGHTS)

    def _block(self, scheme: Mapping[str, Any]) -> Shape:
        whole = self.choice("type", "int", "float", within=scheme) == "int"
        if self.choice("num_bits", 8, 4, within=scheme) == 4 and not whole:
            self.choice("strategy", "tensor_group", within=scheme)
            self.choice("symmetric", True, within=scheme)
            return 1, self.choice("group_size", nvfp4.GROUP, within=scheme)
        strategy = self.choice("strategy", "tensor", "channel", "group", "block", within=scheme)
        if strategy == "block":
            rows, columns = (self.count("block_structure", n) for n in scheme["block_structure"])
            return rows, columns
        if strategy == "group":
            return 1, self.count("group_size", scheme.get("group_size"))
        return 1 if strategy == "channel" else -1, -1

    def claims(self, key: str, dtype: str) -> str | None:
        name = key.removesuffix("_packed")
        return name if name.endswith(".weight") and (name != key or dtype in _UNPACKED) else None

    def _bits(self, width: int, words: int) -> int | None:
        told = (scheme["num_bits"] for scheme in self._schemes if scheme.get("type") != "float")
        return next((bits for bits in told if -(-width * bits // 32) == words), None)

    def packed(self, parts: Parts) -> PackedTensor:
        if (
            "_global_scale" in parts
            or getattr(parts.tensors.get("_packed"), "dtype", "") == "uint8"
        ):
            return nvfp4.packed(parts, "_packed", "_global_scale", divides=True)
        if "_packed" in parts:
            shape = tuple(map(int, parts.get("_shape", ["int64", "int32"], 2).read()))
            codes = parts.get("_packed", ["int32"], shape[0], None)
            if not (bits := self._bits(shape[1], codes.shape[1])):
                raise parts.misfit("_packed", f"the words for {list(shape)} codes")
            code: Code = "uint4" if bits == 4 else "uint8"
            values, zero = viewed(codes, (shape[0], 4 * codes.shape[1]), "uint8"), 2 ** (bits - 1)
        else:
            codes = parts.get("", list(_UNPACKED), None, None)
            shape, code, bits, zero = codes.shape, _UNPACKED[codes.dtype], 8, 0
            values = codes if code == "int8" else viewed(codes, shape, "uint8")
        scales = parts.get("_scale", FLOATS)
        block = parts.block("_scale", shape, self._blocks)
        # A part may be absent only if a scheme of these codes does without it. W4A8 has 4-bit
        # codes that take a byte each.
        kind, widths = "float" if "float" in code else "int", (bits,) if zero else (4, 8)
        typed = (each for each in self._schemes if each.get("type", "int") == kind)
        schemes = [each for each in typed if each.get("num_bits", 8) in widths]
        if not schemes:
            raise parts.misfit("_packed" if zero else "", "codes of another type")
        shifted = "_zero_point" in parts or not any(s.get("symmetric", True) for s in schemes)
        ordered = "_g_idx" in parts or all(s.get("actorder") in _BY_GROUP for s in schemes)
        zeros = self._zeros(parts, blocks_of(shape, block), bits, bool(zero)) if shifted else None
        own = {
            "values": values,
            "scales": viewed(scales, blocks_of(shape, block)),
            "zeros": zeros,
            "groups": parts.groups("_g_idx", shape[1]) if ordered else None,
        }
        return PackedTensor.of(shape, code, block, own, zero=0 if zeros else zero)

    def _zeros(self, parts: Parts, shape: Shape, bits: int, in_words: bool) -> LazyTensor:
        if in_words:
            words = parts.get("_zero_point", ["int32"], -(-shape[0] * bits // 32), shape[1])
            return _PackedZeros("uint8", shape, words, bits)
        scales = parts.tensors["_scale"]
        return viewed(parts.get("_zero_point", ["int8", *FLOATS], *scales.shape), shape)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        import torch

        if "_global_scale" in parts:
            scales = parts("_scale", start, stop).float() / parts("_global_scale")
            return nvfp4.by_maker(parts("_packed", start, stop), scales)
        groups = maker_groups(parts, "_g_idx")
        scales, zeros = parts("_scale"), parts("_zero_point") if "_zero_point" in parts else None
        if "_packed" in parts:
            words = parts("_packed", start, stop)
            bits = self._bits(shape[1], words.shape[1]) or 0

            def signed(words: Tensor, count: int) -> Tensor:
                each = [words >> shift & 2**bits - 1 for shift in range(0, 32, bits)]
                return torch.stack(each, -1).flatten(1)[:, :count] - 2 ** (bits - 1)

            codes = signed(words, shape[1]).float()
            zeros = None if zeros is None else signed(zeros.T, len(scales)).T
        else:
            codes = maker_floats(parts("", start, stop))

        def paired(small: Tensor) -> tuple[Tensor, Tensor]:
            if groups is not None:
                return codes, small[start:stop].float()[:, groups]
            return by_blocks(codes, small, shape, maker_block(shape, scales, self._blocks), start)

        if zeros is not None:
            torch.Tensor.sub_(*paired(zeros))
        torch.Tensor.mul_(*paired(scales))
        return codes

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        if not self._schemes or self.skips(name, "ignore"):
            return None
        scheme, block = self._schemes[0], self._blocks[0]
        if (scheme["num_bits"], scheme.get("type")) == (4, "float"):
            return nvfp4.planned(shape, divides=True)
        in_bytes = self.settings.get("format") in ("int-quantized", "naive-quantized")
        whole: Code = "uint4" if scheme["num_bits"] == 4 and not in_bytes else "int8"
        code: Code = "float8_e4m3fn" if scheme.get("type") == "float" else whole
        return absent(shape, code, block, "bfloat16", zeros=not scheme.get("symmetric", True))
