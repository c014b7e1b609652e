"""Any `nn.Module`, with no weights loaded, to a StableHLO function whose weights are arguments."""

from __future__ import annotations

import functools
import logging
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hloflow.spec.errors import HloflowError, InputError, first_line
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Layer, operands
from hloflow.tasks.base.model import Function
from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.base.process.memory import uncollected
from hloflow.tasks.sources.calling.arrays import HALVES, Module, Tensor, dtype_name, to_numpy
from hloflow.tasks.sources.calling.layers import (
    find_layers,
    layer_named,
    skipped,
    tapped,
    unchanged,
)
from hloflow.tasks.sources.calling.torch_model import FAILED_CHECK
from hloflow.tasks.sources.read.torch.lowering import graph
from hloflow.tasks.sources.read.torch.lowering.decompose import Node, functional, op_name
from hloflow.tasks.sources.read.torch.lowering.graph import ROOT, Check
from hloflow.tasks.sources.read.torch.lowering.table import Value, convert, numpy_type


@dataclass(frozen=True)
class Binding:
    """How one of a module's parameters or buffers is made from stored weights."""

    weights: tuple[TensorSpec, ...]
    assemble: Callable[..., Value] | None = None
    """Takes the weights in the parameter's type. None where the one weight is the parameter."""
    stacks: bool = False
    """Whether each of the `weights` is a stack of stored ones, named as an `Operand` names it."""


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
    layers: Sequence[Layer]

    @property
    def inputs_by_node(self) -> dict[str, TensorSpec]:
        return dict(zip(self.program.graph_signature.user_inputs, self.inputs, strict=True))

    @property
    def probes(self) -> tuple[str, ...]:
        return tuple(probe for layer in self.layers for probe in (layer.input, layer.output))

    @property
    def results(self) -> list[Node]:
        specs, graph = self.program.graph_signature.output_specs, self.program.graph
        returned = zip(specs, graph.output_node().args[0], strict=True)
        return [node for spec, node in returned if spec.kind.name == "USER_OUTPUT"]

    @property
    def slots(self) -> dict[str, str]:
        """For each placeholder that is a parameter or a buffer, its name in the module."""
        signature = self.program.graph_signature
        state = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        return {node: slot.removeprefix(f"{ROOT}.") for node, slot in state.items()}

    def constant(self, node: Node) -> Value:
        target = self.program.graph_signature.inputs_to_lifted_tensor_constants[node.name]
        return to_numpy(self.program.constants[target])

    def inputs_behind(self, name: str) -> set[str]:
        """The inputs that an output or a probe depends on."""
        result = self.results[[*self.outputs, *self.probes].index(name)]
        used = {node.name for node in graph.used_placeholders(self.program.graph, [result])}
        return {spec.name for node, spec in self.inputs_by_node.items() if node in used}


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
def on_shapes(module: Module) -> Iterator[None]:
    """For calls of a module that compute only shapes."""
    _make_fake(module)
    stand_ins = (getattr(tensor, "fake_mode", None) for tensor in module.parameters())
    mode = next(filter(None, stand_ins), None) or FakeTensorMode(allow_non_fake_inputs=True)
    with mode, torch.no_grad():
        yield


@contextmanager
def _quickly() -> Iterator[None]:
    """Tracing makes millions of objects that all stay alive, and a stack trace for every op."""
    compile_now = torch.fx.graph_module._forward_from_src

    def compile_when_called(*source: Any) -> Callable[..., Any]:
        """Each pass has Python compile the whole graph again, and nothing runs most of them."""
        compiled = functools.cache(lambda: compile_now(*source))
        return lambda *args, **kwargs: compiled()(*args, **kwargs)

    known = hasattr(torch.fx.config, "do_not_emit_stack_traces")  # PyTorch 2.11 lacks it.
    with (
        uncollected(),
        swapped(torch.fx.config, do_not_emit_stack_traces=True) if known else nullcontext(),
        swapped(torch.fx.graph_module, _forward_from_src=compile_when_called),  # It has no hook.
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
        cause = first_line(error)
        raise InputError(
            f"torch.export can't trace {paths[id(owner)] or 'the model'} "
            f"({type(owner).__name__}): {cause}",
            "The inputs' shapes (--batch, --seq-len, --input-shape) must suit the model, and its "
            "shapes and control flow must not depend on their values.",
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def trace(
    module: Module, inputs: Sequence[TensorSpec], call: Call, left_out: Collection[str] = ()
) -> Traced:
    """The module's meta tensors are replaced, so afterwards it is good only for more tracing.

    Each layer that is `left_out` hands on what the one before it gave.
    """
    _make_fake(module)
    candidates, names, layers = find_layers(module), list[str](), list[Layer]()
    candidates = [layer for layer in candidates if layer not in left_out]

    def forward(*values: Tensor) -> tuple[Tensor, ...]:
        seen: dict[str, list[Tensor]] = defaultdict(list)

        def record(probe: str, value: Tensor) -> None:
            seen[probe].append(value.clone())  # The model may go on to change it in place.

        with (
            tapped(module, candidates, record),
            skipped(module, candidates, left_out),
            _LiteralsInF32(),
        ):
            outputs = call(module, {spec.name: v for spec, v in zip(inputs, values, strict=True)})
        ran = dict.fromkeys(layer_named(probe.rpartition(":")[0]) for probe in seen)
        names[:] = outputs
        layers[:] = (each for each in ran if len(seen[each.input]) == len(seen[each.output]) == 1)
        return *outputs.values(), *(
            v for each in layers for v in seen[each.input] + seen[each.output]
        )

    root = torch.nn.Module()
    root.add_module(ROOT, module)
    root.forward = forward
    examples = tuple(torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in inputs)
    with _quickly(), _explained(module), unchanged(module), torch.no_grad():
        program = functional(torch.export.export(root, examples, strict=False))
    traced = Traced(program, inputs, names, layers)
    graph.require_fixed_shapes(program.graph, traced.results)
    return traced


@_quickly()
def lower(traced: Traced, bind: Bind, checks: Sequence[Check] = ()) -> Function:
    """With any `checks`, the function has a last output that reports them."""
    program, inputs = traced.program, traced.inputs
    results = [*traced.results, *(check.values for check in checks)]
    signature, state = program.graph_signature, traced.slots
    slots = {
        node: state[node.name]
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
                return traced.constant(node)
            binding, dtype = bindings[slots[node]], numpy_type(node.meta["val"].dtype)
            parts = [convert(stored[spec.name], dtype) for spec in binding.weights]
            return binding.assemble(*parts) if binding.assemble else parts[0]

        made = graph.evaluate(program.graph, results, argument)
        end, last = len(traced.outputs), len(traced.results)
        report = [graph.first_failure(checks, made[last:])] if checks else []
        return [*made[:end], *report, *made[end:last]]

    outputs = list(map(spec_of, traced.outputs, (node.meta["val"] for node in results)))
    if errors := tuple(check.error for check in checks):
        outputs.append(TensorSpec(name=FAILED_CHECK, dtype="int32", shape=(), errors=errors))
    types = [(spec.dtype, spec.static_shape or ()) for spec in (*inputs, *weights.values())]
    counts = {s.name: s.shape[0] for b in bindings.values() if b.stacks for s in b.weights}
    return Function(
        module=graph.to_stablehlo(main, types),
        arguments=tuple(a.replace(count=counts.get(a.name)) for a in operands(inputs, weights)),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        probes=traced.probes,
        layers=tuple(traced.layers),
    )


def spec_of(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name=name, dtype=dtype_name(tensor), shape=tuple(tensor.shape))


def define_op(signature: str, shaped: Callable[..., Any]) -> Any:
    """An op that tracing keeps whole, for the rule of its name. It runs only on shapes."""
    name, schema = signature.split("(", 1)
    op = torch.library.custom_op(f"hloflow::{name}", shaped, mutates_args=(), schema=f"({schema}")
    op.register_fake(shaped)
    return op
