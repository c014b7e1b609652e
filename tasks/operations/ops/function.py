"""The function whose ops are tried, from a bundle or from any other source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hloflow.spec.ops import Ops
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Operand, choose_function, operands
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import as_parts
from hloflow.tasks.base.model import Model
from hloflow.tasks.base.origin import ModuleOrigin, SeveralOrigins


@dataclass(frozen=True)
class IsolatedFunction:
    ops: Ops
    arguments: tuple[Operand, ...]
    inputs: tuple[TensorSpec, ...]
    weights: Mapping[str, LazyTensor]

    @classmethod
    def of(cls, model: Model, name: str | None) -> IsolatedFunction:
        """This runs in a child process."""
        from hloflow.ir import mlir
        from hloflow.ir.partition import isolate, join

        name = choose_function((model.programs or model).functions, name)
        weights = as_parts(model.weights) if model.programs else model.weights
        with mlir.context():
            if model.programs:
                staged = model.programs.functions[name]
                inputs, arguments = staged.inputs, operands(staged.inputs, staged.weights)
                edge = join.Edge(arguments, [spec.name for spec in staged.outputs])
                module = join.join(staged, model.programs.portable, weights, edge)
            else:
                # An export's origin has it as it was written, with its loops still rolled.
                function, inputs = model.functions[name], model.functions[name].inputs
                origin = model.origin
                if isinstance(origin, SeveralOrigins):
                    own = origin.functions[name]
                    origin, weights = own.origin, own.weights
                written = origin if isinstance(origin, ModuleOrigin) else function
                arguments, module = written.arguments, mlir.parse(written.module)
            return cls(isolate.isolate(module), arguments, inputs, weights)
