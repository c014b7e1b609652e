"""What is exported: one function of a bundle, with the weights that it takes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import psutil

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import DoesNotFitError, InputError, some
from hloflow.spec.export import ExportOptions
from hloflow.spec.generation import long_steps
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import StagedFunction, choose_function, parts
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.tensors.lazy import Elementwise, LazyTensor, as_bytes


@dataclass(frozen=True)
class ExportedFunction:
    bundle: Bundle
    name: str
    options: ExportOptions

    @classmethod
    def of(cls, bundle: Bundle, options: ExportOptions) -> ExportedFunction:
        functions, asked = bundle.manifest.functions, bundle.manifest.job.options.get("seq_len")
        name = choose_function(functions, options.function)
        functions = next(part for part in parts(functions) if name in part)
        if (
            asked
            and long_steps(functions)
            and name not in [step.name for step in long_steps(functions)]
        ):
            raise InputError(
                f"at {asked} tokens, {name} is a loop over chunks, and an export is one program",
                "Convert the source with --no-chunks, or export a step with --function: "
                f"{', '.join(step.name for step in long_steps(functions))}.",
            )
        return cls(bundle, name, options)

    @property
    def together(self) -> list[ExportedFunction]:
        """Itself, and the functions that a SavedModel has beside it, which aren't loops' steps."""
        functions = self.bundle.manifest.functions
        if self.options.to != "savedmodel" or self.options.function:
            return [self]
        steps = {step.name for part in parts(functions) for step in long_steps(part)}
        return [replace(self, name=name) for name in functions if name not in steps]

    @property
    def function(self) -> StagedFunction:
        return self.bundle.manifest.functions[self.name]

    @property
    def inputs(self) -> list[TensorSpec]:
        return [spec for spec in self.function.inputs if spec.dtype != TOKEN]

    @property
    def outputs(self) -> list[TensorSpec]:
        return [spec for spec in self.function.outputs if spec.dtype != TOKEN and not spec.errors]

    @property
    def weights(self) -> dict[str, LazyTensor]:
        """In order of first use."""
        return {name: self.bundle.weights[name] for name in self.function.weights}

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights.values())

    @property
    def calls_host(self) -> bool:
        return any(e.host and e.function == self.name for e in self.bundle.manifest.effects)

    def programs(self) -> dict[str, bytes]:
        keys = {stage.program for stage in self.function.stages}
        return {key: self.bundle.program(key) for key in keys}

    def require_memory(self, needed: int, what: str, fix: str) -> None:
        if needed > (free := psutil.virtual_memory().available):
            sizes = f"about {format_size(needed)} of memory, and {format_size(free)} is free"
            raise DoesNotFitError(f"{what} needs {sizes}", fix)

    def refuse_effects(self, cause: str) -> None:
        found = (e.name for e in self.bundle.manifest.effects if e.function == self.name)
        if names := dict.fromkeys(found):
            raise InputError(
                f"{cause} the bundle's side effects: {some(names)}",
                "Export --to stablehlo, or make the source again without them.",
            )

    def weights_as(self, held: Collection[str]) -> tuple[dict[str, LazyTensor], list[str]]:
        """The weights in types that a format holds, and a note if any had to be widened."""
        weights, changes = self.weights, set()
        for name, tensor in weights.items():
            if tensor.dtype not in held:
                wider = dtypes.named(tensor.dtype).roomier
                weights[name] = Retyped(wider, tensor.shape, tensor)
                changes.add(f"{tensor.dtype} as {wider}")
        note = f"Weights are stored wider, and converted inside: {', '.join(sorted(changes))}."
        return weights, [note] if changes else []


@dataclass(frozen=True)
class Retyped(Elementwise):
    """Another tensor's values, in a type that is known to hold them."""

    def chunks(self) -> Iterator[memoryview]:
        old, new = dtypes.named(self.source.dtype).numpy, dtypes.named(self.dtype).numpy
        return (as_bytes(np.frombuffer(chunk, old).astype(new)) for chunk in self.source.chunks())


@dataclass(frozen=True)
class Translation:
    """What a format's `write` returns."""

    notes: tuple[str, ...] = ()
    op_counts: tuple[int, int] | None = None
    """Before and after optimising."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What the format calls each input (`input/NAME`), output and weight, where that differs."""

    def called(self, kind: str, name: str) -> str:
        return self.names.get(f"{kind}/{name}", name)


@dataclass(frozen=True)
class Replay:
    """What an export gave for each case."""

    outputs: list[Arrays]
    how: str
    in_f32: bool = False
    """Whether it computes in f32 what the bundle computes in half precision."""
