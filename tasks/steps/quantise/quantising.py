"""What `--quantize` will do, as data: packed weights whose codes a step will leave in a folder.

The codes lie there one to a byte. They are packed as they stream into the bundle, and the reference
reads them unpacked, so that a fault in packing shows as a difference between the two.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hloflow.spec import digests
from hloflow.spec.packing import VALUES, Packing
from hloflow.spec.sizes import MIB
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.code_digest import code_digest
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, RawTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import Nibbles
from hloflow.tasks.base.model import Reference

SCALE_TYPE = "bfloat16"
"""It has the range of any weight. A scale is rounded before the codes are chosen for it."""

STATISTICS_BYTES = 256 * MIB
"""What calibration may keep of one stage's inputs."""

CHECKSUM_BYTES = 32
"""A file of codes ends with the checksum of the weight that they were made from."""


@dataclass(frozen=True)
class Calibration:
    """A text, and the main function that reads it, as that is before any weight is packed."""

    function: StagedFunction
    programs: Mapping[str, bytes] = field(repr=False)
    tokens: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class Quantising:
    weights: Mapping[str, LazyTensor] = field(repr=False)
    """All of the model's, as they would have shipped."""
    packings: Mapping[str, Packing] = field(repr=False)
    calibration: Calibration | None
    folder: str | None
    """Where the codes will be. A plan with no DEST has none, and its codes are absent."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @cached_property
    def _shared_key(self) -> str:
        seen = self.calibration and (self.weights, self.calibration, self.calibration.tokens)
        return digests.digest_of(seen, code_digest("hloflow.tasks.steps.quantise.step"))

    def file(self, name: str) -> FileInfo:
        """Its name is a digest of all that its bytes depend on."""
        assert self.folder
        packing = self.packings[name]
        key = digests.digest_of(self._shared_key, name, self.weights[name], packing)[:32]
        return FileInfo(files.join(self.folder, key), _file_bytes(packing), key)

    def unpacked(self, name: str) -> PackedTensor:
        """In f32, as the quantiser chose it."""
        packing = self.packings[name]
        parts = _unpacked_parts(packing)
        if self.folder:
            file, offset = self.file(name), 0
            for role, part in parts.items():
                parts[role] = RawTensor(part.dtype, part.shape, file, offset)
                offset += part.nbytes
        code = "uint8" if packing.code == "uint4" else packing.code
        wide = packing.replace(dtype="float32", code=code)
        return PackedTensor(wide.dtype, wide.shape, wide, parts)

    def packed(self) -> dict[str, PackedTensor]:
        """As they ship."""
        made = {}
        for name, packing in self.packings.items():
            parts = dict(self.unpacked(name).parts)
            if packing.code == "uint4":
                shape = (*packing.grid[:-1], math.ceil(packing.grid[-1] / 2))
                parts[VALUES] = Nibbles("uint8", shape, parts[VALUES])
            made[name] = PackedTensor(packing.dtype, packing.shape, packing, parts)
        return made

    def applied_to(self, reference: Reference) -> Reference:
        """The reference of the unquantised model, made to run on the codes."""
        return reference.on({name: self.unpacked(name) for name in self.packings}, self.weights)

    @property
    def scratch_bytes(self) -> int:
        return sum(map(_file_bytes, self.packings.values()))


def _file_bytes(packing: Packing) -> int:
    return sum(part.nbytes for part in _unpacked_parts(packing).values()) + CHECKSUM_BYTES


def _unpacked_parts(packing: Packing) -> dict[str, LazyTensor]:
    typed = {
        VALUES: AbsentTensor("int8" if packing.code == "int8" else "uint8", packing.grid),
        "scales": AbsentTensor(SCALE_TYPE, packing.scale_shape),
        "zeros": AbsentTensor("uint8", packing.scale_shape),
    }
    return {role: typed[role] for role in packing.parts}
