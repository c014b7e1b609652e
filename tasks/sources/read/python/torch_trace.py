"""Tracing a user's module, which is refused if its answer depends on earlier calls."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from hloflow.spec.errors import InputError
from hloflow.spec.signature import TensorSpec
from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.state import changes_state
from hloflow.tasks.sources.calling.torch_model import FAILED_CHECK, TorchModel, snapshot
from hloflow.tasks.sources.read.torch.exporter import Traced, trace
from hloflow.tasks.sources.read.torch.lowering.graph import ROOT, used_placeholders


def _masks_as_given() -> AbstractContextManager[None]:
    """PyTorch's transformers read a mask's values to see if it is causal, only to save time."""
    return swapped(
        torch.nn.modules.transformer,
        _detect_is_causal_mask=lambda mask, is_causal=None, size=None: is_causal is True,
    )


def trace_stateless(model: TorchModel, inputs: Sequence[TensorSpec], name: str) -> Traced:
    changed: set[str] = set()

    def call(module: Module, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        before, tensors = snapshot(module), (*module.named_parameters(), *module.named_buffers())
        with _DataEdits() as edits, _masks_as_given():
            outputs = model.call(module, given)
        del outputs[FAILED_CHECK]  # Lowering computes it.
        edited = edits.targets()
        changed.update(before.changed(), (n for n, tensor in tensors if id(tensor) in edited))
        return outputs

    try:
        traced = trace(model.module, inputs, call)
    except InputError:
        if changed:  # The call itself went well, so PyTorch objects to what it left behind.
            raise changes_state(name, changed) from None
        raise
    if state := _state_read(traced, changed):
        raise changes_state(name, (each.removeprefix(f"{ROOT}.") for each in state))
    return traced


class _DataEdits(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees edits through `tensor.data`, which neither the tensor's version nor a trace records."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: set[int] = set()
        self._aliases: list[tuple[int, Any, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func == torch.Tensor.data.__set__:
            self._assigned.add(id(args[0]))
        elif func == torch.Tensor.data.__get__:
            self._aliases.append((id(args[0]), result, result._version))
        return result

    def targets(self) -> set[int]:
        return self._assigned | {key for key, alias, was in self._aliases if alias._version != was}


def _state_read(traced: Traced, changed: Collection[str]) -> set[str]:
    """`changed` is what a snapshot saw the traced call change. What no output reads may change."""
    program, outputs = traced.program, traced.results[: len(traced.outputs)]
    signature = program.graph_signature
    held = {
        **signature.inputs_to_parameters,
        **signature.inputs_to_buffers,
        **signature.inputs_to_lifted_tensor_constants,
    }
    read = {held[n.name] for n in used_placeholders(program.graph, outputs) if n.name in held}
    written = {f"{ROOT}.{each}" for each in changed}
    returned = zip(signature.output_specs, program.graph.output_node().args[0], strict=True)
    for spec, value in ((spec, value) for spec, value in returned if spec.target):
        sources = {node.name for node in used_placeholders(program.graph, [value])}
        # Masking a parameter in place changes it once and for all; the reference checks that.
        if spec.kind.name == "BUFFER_MUTATION" or sources & set(signature.user_inputs):
            written.add(spec.target)
    return read & written
