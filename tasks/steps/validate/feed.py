"""What a stage is given when it runs alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from hloflow.runtime import xla
from hloflow.runtime.xla.stock import as_type
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Stage


@dataclass
class Feed:
    """One case's values so far, at one precision: the reference's where it has them, else ours."""

    inputs: Arrays
    reference: Arrays
    values: Arrays
    fed: bool = True
    """Whether the reference ran this case at this precision at all."""
    own: set[str] = field(default_factory=set)
    """The values that are ours."""

    def take_up(self, specs: Iterable[TensorSpec], ours: Arrays, wide: bool) -> None:
        """Start with these values of earlier spans."""
        for spec in specs if self.fed else ():
            theirs = self.reference.get(spec.name)
            if spec.name in ours or theirs is None:
                self.values[spec.name] = ours[spec.name]
            else:
                dtype = "float32" if wide and spec.dtype in dtypes.HALF_PRECISION else spec.dtype
                self.values[spec.name] = as_type(theirs, dtype)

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
            self.own.update([] if usable else [name])
            self.values[name] = (
                self.reference[name].astype(ours.dtype, copy=False) if usable else ours
            )

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.inputs.pop(name, None)
            self.values.pop(name, None)
