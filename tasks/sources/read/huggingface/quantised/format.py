"""The interface of a format of quantised checkpoints, and the checks that they all share."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError, some
from hloflow.spec.packing import Code, blocks_of
from hloflow.storage.tensors.lazy import AbsentTensor, InlineTensor, LazyTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.tasks.sources.read.huggingface.quantised.settings import unknown

Tensor = Any
"""PyTorch's. Only the reference imports it."""

FLOATS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Parts:
    """The tensors that make one weight, by how their keys end."""

    weight: str
    stem: str
    tensors: Mapping[str, LazyTensor]
    url: str

    def __contains__(self, ending: str) -> bool:
        return ending in self.tensors

    def get(self, ending: str, types: Sequence[str], *shape: int | None) -> LazyTensor:
        """A part, which must have one of these types. None in its `shape` is any size."""
        if ending not in self.tensors:
            raise InputError(
                f"{self.stem}{ending} is missing from {self.url}, and {self.weight} can't be "
                "decoded without it",
                "Download or save the checkpoint again.",
            )
        tensor = self.tensors[ending]
        sizes = zip(tensor.shape, shape or tensor.shape, strict=False)
        fits = len(shape) in (0, len(tensor.shape)) and all(n in (has, None) for has, n in sizes)
        if tensor.dtype not in types or not fits or 0 in tensor.shape:
            raise self.misfit(ending, dtypes.describe(" or ".join(types), shape).removesuffix("[]"))
        return tensor

    def groups(self, ending: str, width: int) -> LazyTensor | None:
        """Each column's group. Writers fill it with -1 to say that the columns are in order."""
        groups = self.get(ending, ["int32"], width)
        unset = groups.rows(0, 1).read()[0] == -1 and (groups.read() == -1).all()
        return None if unset else groups

    def misfit(self, ending: str, needed: str) -> InputError:
        tensor = self.tensors[ending]
        return InputError(
            f"{self.stem}{ending} in {self.url} is {dtypes.describe(tensor.dtype, tensor.shape)}, "
            f"and its quantization_config needs {needed}",
            "The config and the weights come from different saves, or one of them is damaged.",
        )

    def block(self, ending: str, shape: Shape, offered: Iterable[Sequence[int]] = ()) -> Shape:
        """How many codes share each of these scales: all, a row, or a block that the config offers.

        A size of -1 is a whole axis. Each matrix of a stack has scales of its own.
        """
        found = self.tensors[ending].shape
        for steps in (*offered, (-1, -1), (1, -1)):
            block = _fitted(steps, shape)
            needed = blocks_of(shape, block)
            flat = needed[-1] == 1 and [n for n in found if n != 1] == [n for n in needed if n != 1]
            if found == needed or flat:
                return block
        raise self.misfit(ending, f"scales for {list(shape)} codes")


def _fitted(steps: Sequence[int], grid: Shape) -> Shape:
    """A block for every axis, from one for the last few, in which -1 is a whole axis."""
    every = zip((*[1] * (len(grid) - len(steps)), *steps), grid, strict=True)
    return tuple(size if step < 0 else min(step, size) for step, size in every)


class StockParts(Protocol):
    """The same tensors, as safetensors or PyTorch itself reads them."""

    @property
    def stem(self) -> str: ...

    def __contains__(self, ending: str) -> bool: ...

    def __call__(self, ending: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Some of a part's rows, or all."""


class Format(ABC):
    """Made from a `quantization_config`. It refuses any setting that it would misread."""

    ENDINGS: ClassVar[tuple[str, ...]]
    SIGNS: ClassVar[tuple[str, ...]] = ()
    """The endings that show a weight to be packed."""
    WEIGHT: ClassVar[str] = ""
    """The ending of the weight's own name."""
    READS: ClassVar[tuple[str, ...]] = ()
    """The settings that it reads, or that only say what the tensors themselves show."""

    always_linear: bool = False
    """Whether GPT-2's transposed weights are stored as a linear layer's are."""
    also: tuple[str, ...] = ()
    """What the scheme quantises besides weights, and a bundle doesn't."""

    def __init__(self, settings: Mapping[str, Any], url: str) -> None:
        self.settings, self.url = settings, url
        self.read_settings()

    def read_settings(self) -> None:  # noqa: B027
        """Refuse those that aren't read, and keep what the others say."""

    def unknown_settings(self) -> Iterator[str]:
        yield from unknown(self.settings, self.READS)
        for own in self.overrides().values():
            yield from unknown(own, self.READS)

    def overrides(self) -> Mapping[str, Mapping[str, Any]]:
        """GPTQModel's `dynamic`: other settings for the modules that match a pattern."""
        dynamic = self.settings.get("dynamic") or {}
        return {form: own for form, own in dynamic.items() if not form.startswith("-:")}

    def own_settings(self, module: str) -> Mapping[str, Any]:
        """With those of the first pattern that matches."""
        for form, own in self.overrides().items():
            try:
                if re.match(form.removeprefix("+:"), module):
                    return {**self.settings, **own}
            except re.error:
                raise self.unread(f"dynamic={form}", "It isn't a valid pattern.") from None
        return self.settings

    def claims(self, key: str, dtype: str) -> str | None:
        """For a tensor that shows a weight to be packed, the stem of that weight's keys."""
        return next((key.removesuffix(sign) for sign in self.SIGNS if key.endswith(sign)), None)

    @abstractmethod
    def packed(self, parts: Parts) -> PackedTensor:
        """The weight in our own encoding, with no value changed."""

    @abstractmethod
    def by_maker(self, parts: StockParts, shape: Shape, start: int, stop: int) -> Tensor:
        """For the reference: these rows in f32, by the maker's arithmetic and none of our own."""

    @abstractmethod
    def planned(self, name: str, shape: Shape) -> PackedTensor | None:
        """What a projection would be, for a plan that has only the config."""

    def choice(self, name: str, *read: object, within: Mapping[str, Any] | None = None) -> Any:
        """A setting, which must be one of those that are `read`. The first is its default."""
        value = (self.settings if within is None else within).get(name)
        value = read[0] if value is None else value.lower() if isinstance(value, str) else value
        if value not in read:
            listed = some(str(each).lower() for each in read if each is not None)
            raise self.unread(f"{name}={value}", f"{name} may be {listed}." if listed else "")
        return value

    def count(self, name: str, value: object) -> int:
        """A size from the config, where -1 is a whole axis."""
        if type(value) is not int or not (value > 0 or value == -1):
            raise self.unread(f"{name}={value}", "It should be a positive whole number.")
        return value

    def unread(self, what: str, hint: str = "") -> InputError:
        return InputError(
            f"{self.url} is quantised with {self.settings.get('quant_method')} and {what[:200]}, "
            "which isn't read",
            hint,
            "Convert another release of the model, or have its maker's tools dequantise it.",
        )

    def skips(self, name: str, setting: str) -> bool:
        """Whether a list in the config keeps this weight's module as it was."""
        module = name.removesuffix(".weight")
        for entry in map(str, self.settings.get(setting) or ()):
            form = entry[3:] if entry.startswith("re:") else rf"(.*\.)?{entry}(\.|$)"
            try:
                if re.match(form, module):
                    return True
            except re.error:
                raise self.unread(f"{setting}={entry}", "It isn't a valid pattern.") from None
        return False


def absent(shape: Shape, code: Code, block: Shape, scale: str, **more: Any) -> PackedTensor:
    """A packed weight known only by its types. `zeros` is one, and `block` is of the last axes."""
    grid = more.get("grid", shape)
    block = _fitted(block, grid)
    width = -(-grid[-1] // (2 if code == "uint4" else 1))
    parts: dict[str, LazyTensor] = {
        "values": AbsentTensor("int8" if code == "int8" else "uint8", (*grid[:-1], width)),
        "scales": AbsentTensor(scale, blocks_of(grid, block)),
    }
    if more.pop("zeros", False):
        parts["zeros"] = AbsentTensor("uint8", blocks_of(grid, block))
    return PackedTensor.of(shape, code, block, parts | more.pop("others", {}), **more)


def fp4_book() -> InlineTensor:
    every = np.arange(16, dtype=np.uint8).view(dtypes.named("float4_e2m1fn").numpy)
    return InlineTensor.of(every.astype(np.float32))


def maker_groups(parts: StockParts, ending: str) -> Tensor | None:
    """For the reference: each column's group, unless the columns are in order."""
    groups = parts(ending).long() if ending in parts else None
    return None if groups is None or groups.max() < 0 else groups


def maker_floats(codes: Tensor) -> Tensor:
    """For the reference: `codes.float()`. PyTorch is slow at fp8, so it converts each pair once."""
    import torch

    if not codes.is_floating_point() or codes.shape[-1] % 2 or codes.storage_offset() % 2:
        return codes.float()
    pairs = codes.contiguous().view(torch.uint16).flatten().int()
    return _pairs(codes.dtype).index_select(0, pairs).view(torch.float32).view(codes.shape)


@functools.cache
def _pairs(dtype: Any) -> Tensor:
    import torch

    return torch.arange(1 << 16).to(torch.uint16).view(dtype).float().view(torch.int64)


def by_blocks(
    codes: Tensor, small: Tensor, shape: Shape, block: Sequence[int], start: int
) -> tuple[Tensor, Tensor]:
    """For the reference: a view of the rows from `start` on, and their scales to broadcast."""
    import torch

    rows = torch.arange(start, start + len(codes)) // block[0]
    small = small.reshape(blocks_of(shape, block)).float()[rows]
    ragged = shape[-1] % block[-1]
    for axis in range(1, len(shape) if ragged else len(shape) - 1):
        small = small.repeat_interleave(block[axis], axis).narrow(axis, 0, shape[axis])
    return (codes, small) if ragged else (codes.unflatten(-1, (-1, block[-1])), small[..., None])


def maker_block(shape: Shape, scales: Tensor, offered: Iterable[Sequence[int]]) -> list[int]:
    """For the reference: the config's block where the scales have its count, and else theirs."""
    *outer, height, width = shape
    each = scales.numel() // (outer[0] if outer else 1)
    for rows, columns in offered:
        block = [rows if rows > 0 else height, columns if columns > 0 else width]
        if list(scales.shape[-2:]) == [-(-height // block[0]), -(-width // block[1])]:
            return [1] * len(outer) + block
    return [1] * len(outer) + [height if each == 1 else 1, width]
