"""The function whose ops are tried, from a bundle or from any other source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hloflow.spec.dtypes import Arrays
from hloflow.spec.ops import Ops
from hloflow.spec.options import Options
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Operand, StagedFunction, choose_function
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.model import Model
from hloflow.tasks.origin import ModuleOrigin


@dataclass(frozen=True)
class Subject:
    ops: Ops
    arguments: tuple[Operand, ...]
    inputs: tuple[TensorSpec, ...]
    weights: Mapping[str, LazyTensor]

    @classmethod
    def of(cls, model: Model, name: str | None) -> Subject:
        """This runs in a child process."""
        from hloflow.ir import mlir
        from hloflow.ir.partition import isolate, join

        name = choose_function((model.programs or model).functions, name)
        with mlir.context():
            if model.programs:
                staged = model.programs.functions[name]
                inputs = staged.inputs
                used = (a.name for s in staged.stages for a in s.arguments if a.kind == "weight")
                arguments = (
                    *(Operand(kind="input", name=spec.name) for spec in inputs),
                    *(Operand(kind="weight", name=weight) for weight in dict.fromkeys(used)),
                )
                edge = join.Edge(arguments, [spec.name for spec in staged.outputs])
                module = join.join(staged, model.programs.portable, model.weights, edge)
            else:
                # An export's origin has it as it was written, with its loops still rolled.
                function, inputs = model.functions[name], model.functions[name].inputs
                written = model.origin if isinstance(model.origin, ModuleOrigin) else function
                arguments, module = written.arguments, mlir.parse(written.module)
            return cls(isolate.isolate(module), arguments, inputs, model.weights)

    def sample_inputs(self, options: Options) -> Arrays:
        """The user's, or else seeded ones."""
        from hloflow.tasks.validate.cases import make_cases

        function = StagedFunction(inputs=self.inputs, outputs=(), stages=(), results=())
        return make_cases({"": function}, options)[-1 if options.inputs else 0].inputs
