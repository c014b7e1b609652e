"""The plan's part for `--quantize`: packed weights whose codes a step will leave in a folder.

The codes lie there one to a byte. They are packed as they stream into the bundle, and the reference
reads them unpacked, so that a fault in packing shows as a difference between the two.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from hloflow.spec import digests, dtypes
from hloflow.spec.errors import InputError
from hloflow.spec.generation import TOKENIZER, predicts_text
from hloflow.spec.options import Options
from hloflow.spec.packing import VALUES, Packing
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.code_digest import code_digest
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, RawTensor
from hloflow.storage.tensors.packed import PackedTensor, packed_among
from hloflow.storage.tensors.repacking import Nibbles
from hloflow.tasks.base import repeats
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate.model_folder import CONFIG
from hloflow.tasks.base.model import Function, Model
from hloflow.tasks.base.process import child
from hloflow.tasks.steps.plan import schemes

if TYPE_CHECKING:
    from hloflow.ir.rewrite.weight_products import Use

SCALE_TYPE = "bfloat16"
"""It has the range of any weight. A scale is rounded before the codes are chosen for it."""

CHECKSUM_BYTES = 32
"""A file of codes ends with the checksum of the weight that they were made from."""


@dataclass(frozen=True)
class Walk:
    """The main function, as it is before any weight is packed."""

    function: StagedFunction
    programs: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class Quantising:
    weights: Mapping[str, LazyTensor] = field(repr=False)
    """All of the model's, as they would have shipped."""
    packings: Mapping[str, Packing] = field(repr=False)
    walk: Walk | None
    """Set if text is to be run through the model."""
    text: object
    """What tells one calibration from another."""
    folder: str = ""

    @cached_property
    def _shared_key(self) -> str:
        seen = (self.weights, self.walk, self.text) if self.walk else None
        return digests.digest_of(seen, code_digest("hloflow.tasks.steps.quantise.step"))

    def file(self, name: str) -> FileInfo:
        """Its name is a digest of all that its bytes depend on."""
        packing = self.packings[name]
        key = digests.digest_of(self._shared_key, name, self.weights[name], packing)[:32]
        size = sum(part.nbytes for part in _unpacked_parts(packing).values()) + CHECKSUM_BYTES
        return FileInfo(files.join(self.folder, key), size, key)

    def unpacked(self, name: str) -> PackedTensor:
        """In f32, as the quantiser chose it."""
        packing, file, offset, parts = self.packings[name], self.file(name), 0, {}
        for role, part in _unpacked_parts(packing).items():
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

    @property
    def scratch_bytes(self) -> int:
        return sum(self.file(name).size for name in self.packings)


def _unpacked_parts(packing: Packing) -> dict[str, LazyTensor]:
    typed = {
        VALUES: AbsentTensor("int8" if packing.code == "int8" else "uint8", packing.grid),
        "scales": AbsentTensor(SCALE_TYPE, packing.scale_shape),
        "zeros": AbsentTensor("uint8", packing.scale_shape),
    }
    return {role: typed[role] for role in packing.parts}


def plan_quantising(
    model: Model, job: Job, *, preview: bool = False
) -> tuple[Model, Quantising | None]:
    """The model with its packed weights. One that comes from a bundle has them already.

    A `preview` has read no tokenizer, and takes it that there is one.
    """
    options = job.options
    if not options.quantize or model.programs:
        return model, None
    if packed_among(model.weights):
        raise InputError(
            f"{job.source} is quantised already",
            "Leave out --quantize to keep its codes, or add --dequantize to round it again.",
        )
    own = {
        name: tensor
        for name, tensor in model.weights.items()
        if name not in model.buffers and tensor.dtype in (*dtypes.HALF_PRECISION, "float32")
    }
    asked = next(iter(model.functions.values())), model.weights, set(own), options
    walk, packings = child.call(
        _choose, *asked, CONFIG in model.assets, doing="choosing the weights to quantise"
    )
    can = predicts_text(model.functions, model.assets.get) and (
        preview or TOKENIZER in model.assets
    )
    # At 8 bits, calibrating a large model would take many times as long as all the rest.
    wants = options.calibration_text or options.quantize == "int4" or schemes.is_small(own)
    text = job.settings().get("calibration_text"), digests.digest_of(model.assets)
    quantising = Quantising(model.weights, packings, walk if can and wants else None, text)
    return replace(model, weights={**model.weights, **quantising.packed()}), quantising


def _choose(
    main: Function,
    weights: Mapping[str, LazyTensor],
    eligible: set[str],
    options: Options,
    named: bool,
) -> tuple[Walk, dict[str, Packing]]:
    from hloflow.ir import mlir
    from hloflow.ir.rewrite.weight_products import use_of

    walk = Walk(*repeats.staged(main))
    by_program: dict[str, list[Use | None]] = {}
    for key, program in walk.programs.items():
        with mlir.parsed(program) as module:
            by_program[key] = list(map(use_of, mlir.main_block(module).arguments))
    uses: dict[str, Use] = {}
    for stage in walk.function.stages:
        for position, operand in stage.weights.items():
            use, known = by_program[stage.program][position], uses.get(operand.name)
            if use and operand.name in eligible and (not known or known.lookup):
                uses[operand.name] = use
    return walk, schemes.choose(walk.function, weights, uses, options, named)
