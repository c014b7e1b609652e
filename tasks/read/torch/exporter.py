"""Any `nn.Module`, with no weights loaded, to a StableHLO function whose weights are arguments."""

from __future__ import annotations

import functools
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Layer, Operand
from hloflow.tasks.model import Function
from hloflow.tasks.process.memory import uncollected
from hloflow.tasks.read.torch.arrays import HALVES, Tensor, dtype_name, to_numpy
from hloflow.tasks.read.torch.layers import Module, find_layers, layer_named, named_outputs, tapped
from hloflow.tasks.read.torch.lowering import graph
from hloflow.tasks.read.torch.lowering.decompose import Node, functional, op_name
from hloflow.tasks.read.torch.lowering.table import Value, convert, numpy_type

_ROOT = "wrapped"


@dataclass(frozen=True)
class Binding:
    """How one of a module's parameters or buffers is made from stored weights."""

    weights: tuple[TensorSpec, ...]
    assemble: Callable[..., Value] | None = None
    """Takes the weights in the parameter's type. None where the one weight is the parameter."""


Bind = Callable[[Mapping[str, set[str]]], Mapping[str, Binding]]
"""Given each parameter and buffer that the outputs depend on, with the ops that read it."""

Call = Callable[[Module, Mapping[str, Tensor]], dict[str, Tensor]]
"""Runs a module on inputs by name, for outputs by name."""


@dataclass(frozen=True)
class Traced:
    """A program that returns its `outputs`, and then each layer's input and output."""

    program: Any
    inputs: Sequence[TensorSpec]
    outputs: Sequence[str]
    layers: Sequence[Layer] = ()
    root: str = ""
    """What tracing put in front of the module's own paths."""

    @property
    def probes(self) -> tuple[str, ...]:
        return tuple(probe for layer in self.layers for probe in (layer.input, layer.output))

    @property
    def results(self) -> list[Node]:
        specs, graph = self.program.graph_signature.output_specs, self.program.graph
        returned = zip(specs, graph.output_node().args[0], strict=True)
        return [node for spec, node in returned if spec.kind.name == "USER_OUTPUT"]

    def inputs_behind(self, probe: str) -> set[str]:
        """The inputs that a probe's value depends on."""
        result = self.results[len(self.outputs) + self.probes.index(probe)]
        used = {node.name for node in graph.used_placeholders(self.program.graph, [result])}
        named = zip(self.program.graph_signature.user_inputs, self.inputs, strict=True)
        return {spec.name for node, spec in named if node in used}


class _Probed(torch.nn.Module):  # type: ignore[misc]
    """Returns a module's outputs, and then the hidden states around its layers."""

    def __init__(self, module: Module, inputs: Sequence[str], call: Call) -> None:
        super().__init__()
        self.add_module(_ROOT, module)
        self.names, self.call = inputs, call
        self.candidates = find_layers(module)

    def run(self, values: Sequence[Tensor]) -> tuple[dict[str, Tensor], dict[Layer, list[Tensor]]]:
        seen: list[tuple[str, Tensor]] = []

        def record(probe: str, value: Tensor) -> Tensor:
            seen.append((probe, value.clone()))  # The model may go on to change it in place.
            return value

        module, inputs = getattr(self, _ROOT), dict(zip(self.names, values, strict=True))
        with tapped(module, self.candidates, record), _LiteralsInF32():
            outputs = self.call(module, inputs)
        calls, probes = Counter(probe for probe, _ in seen), dict(seen)
        ran = dict.fromkeys(layer_named(probe.rpartition(":")[0]) for probe in probes)
        return outputs, {
            layer: [probes[layer.input], probes[layer.output]]
            for layer in ran
            if calls[layer.input] == calls[layer.output] == 1
        }


class _LiteralsInF32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Keeps the digits of `torch.tensor(x, dtype=half)`, by making its rounding an op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("dtype") in HALVES:
            return func(*args, **{**kwargs, "dtype": torch.float32}).to(kwargs["dtype"])
        return func(*args, **kwargs)


def _make_fake(module: Module) -> None:
    """Give every meta tensor a CPU stand-in; on meta, constants made in `forward` would be lost.

    Tied parameters get one each, as only the checkpoint can say whether they really are tied.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        for owner in module.modules():
            for slots in (owner._parameters, owner._buffers):
                for name, tensor in slots.items():
                    if tensor is not None and tensor.is_meta:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                        is_parameter = slots is owner._parameters
                        slots[name] = torch.nn.Parameter(fake, False) if is_parameter else fake


@contextmanager
def _quickly() -> Iterator[None]:
    """Tracing makes millions of objects that all stay alive, and a stack trace for every op."""
    compile_now = torch.fx.graph_module._forward_from_src

    def compile_when_called(*source: Any) -> Callable[..., Any]:
        """Each pass has Python compile the whole graph again, and nothing runs most of them."""
        compiled = functools.cache(lambda: compile_now(*source))
        return lambda *args, **kwargs: compiled()(*args, **kwargs)

    with (
        uncollected(),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True)
        if hasattr(torch.fx.config, "do_not_emit_stack_traces")  # PyTorch 2.11 lacks it.
        else nullcontext(),
        mock.patch("torch.fx.graph_module._forward_from_src", compile_when_called),
    ):
        yield


@contextmanager
def _explained(module: Module) -> Iterator[None]:
    """Keep PyTorch's diagnostics off the terminal, and name the module where tracing failed."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    except (HloflowError, MemoryError):
        raise
    except Exception as error:
        paths = {id(each): path for path, each in module.named_modules()}
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        owner = next((each for each in reversed(owners) if id(each) in paths), module)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"torch.export can't trace {paths[id(owner)] or 'the model'} "
            f"({type(owner).__name__}): {cause}",
            "The inputs' shapes (--batch, --seq-len, --input-shape) must suit the model, and its "
            "shapes and control flow must not depend on their values.",
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def export(
    module: Module,
    inputs: Sequence[TensorSpec],
    bind: Bind,
    settings: Mapping[str, Any] | None = None,
) -> Function:
    """Trace `module(**inputs, **settings)`, and lower it."""

    def call(module: Module, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return named_outputs(module(**given, **(settings or {})))

    return lower(trace(module, inputs, call), bind)


def trace(module: Module, inputs: Sequence[TensorSpec], call: Call) -> Traced:
    """The module's meta tensors are replaced, so afterwards it is good only for more tracing."""
    _make_fake(module)
    probed = _Probed(module, [spec.name for spec in inputs], call)
    names: list[str] = []
    layers: list[Layer] = []

    def forward(*values: Tensor) -> tuple[Tensor, ...]:
        outputs, probes = probed.run(values)
        names[:], layers[:] = outputs, probes
        return *outputs.values(), *(value for pair in probes.values() for value in pair)

    probed.forward = forward
    examples = tuple(torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in inputs)
    with _quickly(), _explained(module), torch.no_grad():
        program = functional(torch.export.export(probed, examples, strict=False))
    return Traced(program, inputs, names, layers, _ROOT)


@_quickly()
def lower(traced: Traced, bind: Bind) -> Function:
    program, inputs, results = traced.program, traced.inputs, traced.results
    signature = program.graph_signature
    state = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    slots = {
        node: state[node.name].removeprefix(f"{traced.root}.")
        for node in graph.used_placeholders(program.graph, results)
        if node.name in state
    }
    bindings = bind({slot: {op_name(u.target) for u in n.users} for n, slot in slots.items()})
    weights = {spec.name: spec for slot in slots.values() for spec in bindings[slot].weights}

    def main(*values: Value) -> list[Value]:
        given = dict(zip(signature.user_inputs, values, strict=False))
        stored = dict(zip(weights, values[len(inputs) :], strict=True))

        def argument(node: Node) -> Value:
            if node.name in given:
                return given[node.name]
            if node not in slots:
                target = signature.inputs_to_lifted_tensor_constants[node.name]
                return to_numpy(program.constants[target])
            binding, dtype = bindings[slots[node]], numpy_type(node.meta["val"].dtype)
            parts = [convert(stored[spec.name], dtype) for spec in binding.weights]
            return binding.assemble(*parts) if binding.assemble else parts[0]

        return graph.evaluate(program.graph, results, argument, root=traced.root)

    types = [(spec.dtype, spec.static_shape or ()) for spec in (*inputs, *weights.values())]
    return Function(
        module=graph.to_stablehlo(main, types),
        arguments=(
            *(Operand(kind="input", name=spec.name) for spec in inputs),
            *(Operand(kind="weight", name=name) for name in weights),
        ),
        inputs=tuple(inputs),
        outputs=tuple(
            spec_of(name, node.meta["val"])
            for name, node in zip(traced.outputs, results, strict=False)
        ),
        probes=traced.probes,
        layers=tuple(traced.layers),
    )


def spec_of(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name=name, dtype=dtype_name(tensor), shape=tuple(tensor.shape))
