"""bitsandbytes' nf4 and fp4: a code book, in blocks that run on from one row to the next."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import numpy as np

from hloflow.spec.dtypes import Array, Shape
from hloflow.spec.packing import blocks_of
from hloflow.storage.tensors.lazy import AbsentTensor, InlineTensor, LazyTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import Rewritten, viewed
from hloflow.tasks.sources.read.huggingface.quantised.format import (
    FLOATS,
    Format,
    Parts,
    StockParts,
    Tensor,
    absent,
)

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")


@dataclass(frozen=True)
class _LowFirst(Rewritten):
    def rewrite(self, band: Array) -> Array:
        return band << 4 | band >> 4


class BitsAndBytes(Format):
    ENDINGS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *_STATES)
    SIGNS = ENDINGS[1:]
    READS = (
        *("load_in_4bit", "_load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type"),
        *("bnb_4bit_use_double_quant", "bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"),
        *("llm_int8_threshold", "llm_int8_skip_modules", "llm_int8_has_fp16_weight"),
        "llm_int8_enable_fp32_cpu_offload",
    )
    always_linear = True

    def read_settings(self) -> None:
        self.choice("load_in_8bit", False)
        self._state = _STATES[self.choice("bnb_4bit_quant_type", "fp4", "nf4") == "fp4"]

    def packed(self, parts: Parts) -> PackedTensor:
        try:
            state = json.loads(parts.get(self._state, ["uint8"], None).read().tobytes())
            shape = tuple(self.count("shape", size) for size in state["shape"])
            group, count = self.count("blocksize", state["blocksize"]), math.prod(shape)
            nested = "nested_blocksize" in state and self.count("nested", state["nested_blocksize"])
            offset = np.float32(state["nested_offset"] if nested else 0)
        except (ValueError, KeyError, TypeError):
            raise parts.misfit(self._state, "JSON with a shape and a blocksize") from None
        if (codes := parts.get("", ["uint8", *FLOATS])).nbytes != -(-count // 2):
            raise parts.misfit("", f"the bytes for {list(shape)} codes")
        # Where no block crosses a row, the rows can be decoded, and split over devices, apart.
        grid = shape if shape[-1] % math.lcm(group, 2) == 0 else (count,)
        blocks = -(-count // group)
        by_block = (*grid[:-1], -(-grid[-1] // group))
        scales: LazyTensor = parts.get(".absmax", ["uint8" if nested else "float32"], blocks)
        if nested:
            inner = {
                "values": scales,
                "scales": parts.get(".nested_absmax", ["float32"], -(-blocks // nested)),
                "book": parts.get(".nested_quant_map", ["float32"], 256),
                "offset": InlineTensor.of(np.array(offset)),
            }
            scales = PackedTensor.of(by_block, "uint8", (nested,), inner, grid=(blocks,))
        rows = viewed(codes, (*grid[:-1], -(-grid[-1] // 2)), "uint8")
        own = {
            "values": _LowFirst("uint8", rows.shape, rows),
            "scales": scales if nested else viewed(scales, by_block),
            "book": parts.get(".quant_map", ["float32"], 16),
        }
        return PackedTensor.of(shape, "uint4", (*[1] * (len(grid) - 1), group), own, grid=grid)

    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        import torch

        state, scales = json.loads(parts(self._state).numpy().tobytes()), parts(".absmax")
        first, last = (row * math.prod(shape[1:]) for row in (start, stop))
        group = state["blocksize"]
        blocks = torch.arange(first // group, -(-last // group))
        scales = scales[blocks]
        if "nested_blocksize" in state:
            outer = parts(".nested_absmax")[blocks // state["nested_blocksize"]]
            scales = parts(".nested_quant_map")[scales.long()] * outer + state["nested_offset"]
        pairs = parts("").reshape(-1).view(torch.uint8)[first // 2 : -(-last // 2)].int()
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[first % 2 :][: last - first]
        scales = scales.repeat_interleave(group)[first % group :][: last - first]
        return (parts(".quant_map")[codes] * scales).reshape(-1, *shape[1:])

    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        if self.skips(name, "llm_int8_skip_modules"):
            return None
        block = (*[1] * (len(shape) - 1), 64)
        others: dict[str, LazyTensor] = {"book": AbsentTensor("float32", (16,))}
        if self.settings.get("bnb_4bit_use_double_quant"):
            few, book = blocks_of(shape, block), {"book": AbsentTensor("float32", (256,))}
            grid = (math.prod(few),)
            others["scales"] = absent(few, "uint8", (256,), "float32", grid=grid, others=book)
        return absent(shape, "uint4", block, "float32", others=others)
