"""What the source's values become when products round their operands, as a fast device's do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hloflow.ir import mlir
from hloflow.ir.rewrite import precision
from hloflow.runtime import xla
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.tolerance import Rule
from hloflow.runtime.effects import stand_in
from hloflow.runtime.executables import Devices
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.wiring import Stage
from hloflow.storage.bundle.reader import Bundle


class OnCpu(LoadedBundle):
    """The portable programs on the CPU, with operands rounded to `bits` of mantissa, or whole."""

    def __init__(self, bundle: Bundle, bits: int | None) -> None:
        super().__init__(bundle, target="cpu", executables=False, resident=False, host=stand_in)
        self._bits = bits

    def _load(self, program: str, devices: Devices) -> xla.Loaded:
        if self._bits is None:
            return super()._load(program, devices)
        with mlir.parsed(self.bundle.program(program)) as module:
            precision.settle(module, self.manifest.job.products)
            precision.round_operands(module, self._bits)
            rounded = mlir.to_portable(module)
        return self.executables.compiled(program, rounded, devices)


def rounds(loaded: LoadedBundle, rule: Rule) -> bool:
    return bool(loaded.product_bits) and rule.precision is None and not rule.overridden


def with_rounding(
    loaded: LoadedBundle, run: Callable[[LoadedBundle], Arrays], values: ReferenceValues
) -> ReferenceValues:
    """`values`, whose `native` ones are now the source's with the rounding of `loaded`'s device.

    `run` gives a bundle's rows for those values. Only the difference that rounding makes is taken
    from it, so that a wrong program or weight can't pass as its own noise.
    """
    exact, rounded = (run(OnCpu(loaded.bundle, bits)) for bits in (None, loaded.product_bits))
    native = {}
    for name, ours in exact.items():
        truth = values.truth[name]
        if ours.shape != truth.shape:
            continue
        if dtypes.named(ours.dtype.name).inexact:
            with np.errstate(invalid="ignore"):
                moved = rounded[name] - ours
            native[name] = truth + np.where(np.isfinite(moved), moved, 0)
        else:  # Rounding may change which of two near ties an index picks.
            native[name] = np.where(rounded[name] == ours, truth, rounded[name])
    return replace(values, native=native)


def known_rows(
    function: str, inputs: Arrays, values: ReferenceValues, loaded: LoadedBundle
) -> Arrays:
    """The rows of each inner value and output that the source's are known for."""
    found: Arrays = {}

    def keep(stage: Stage | None, made: Arrays) -> None:
        found.update({n: values.pick(n, a) for n, a in made.items() if n in values.truth})

    keep(None, loaded.run_stored(inputs, function, keep))
    return found
