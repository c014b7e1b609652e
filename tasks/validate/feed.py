"""What a stage is given when it runs alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from hloflow.runtime import xla
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.wiring import Stage


@dataclass
class Feed:
    """One case's values so far, at one precision: the reference's where it has them, else ours."""

    inputs: Arrays
    reference: Arrays
    values: Arrays

    def arguments(self, stage: Stage, weights: dict[int, xla.Buffer], wide: bool) -> list[Array]:
        taken = []
        for position, operand in enumerate(stage.arguments):
            if operand.kind == "weight":
                taken.append(weights[position])
            else:
                array = (self.inputs if operand.kind == "input" else self.values)[operand.name]
                taken.append(dtypes.widened(array) if wide else array)
        return taken

    def carry_on(self, made: Arrays) -> None:
        for name, ours in made.items():
            theirs = self.reference.get(name)
            usable = theirs is not None and theirs.shape == ours.shape
            self.values[name] = (
                self.reference[name].astype(ours.dtype, copy=False) if usable else ours
            )

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.inputs.pop(name, None)
            self.values.pop(name, None)
