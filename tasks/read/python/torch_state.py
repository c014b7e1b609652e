"""Refusing a PyTorch module whose answer depends on its earlier calls."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hloflow.tasks.read.python.state import Snapshot, changes_state
from hloflow.tasks.read.torch.exporter import Traced
from hloflow.tasks.read.torch.layers import Module
from hloflow.tasks.read.torch.lowering.graph import used_placeholders

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def snapshot(module: Module) -> Snapshot:
    def attributes() -> Iterator[tuple[str, dict[str, Any]]]:
        for path, owner in module.named_modules():
            own = {key: value for key, value in vars(owner).items() if key not in _BOOKKEEPING}
            yield path, own | owner._buffers

    return Snapshot(attributes, lambda value: value._version if torch.is_tensor(value) else None)


@contextmanager
def watching(module: Module, changed: set[str]) -> Iterator[None]:
    """Add to `changed` what the block changes in the module."""
    before, tensors = snapshot(module), (*module.named_parameters(), *module.named_buffers())
    with _DataEdits() as edits:
        yield
    edited = edits.targets()
    changed.update(before.changed(), (name for name, tensor in tensors if id(tensor) in edited))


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


def refuse_state(traced: Traced, changed: Collection[str], name: str) -> None:
    """`changed` is what a snapshot saw the traced call change. What no output reads may change."""
    program, outputs = traced.program, traced.results[: len(traced.outputs)]
    signature = program.graph_signature
    held = {
        **signature.inputs_to_parameters,
        **signature.inputs_to_buffers,
        **signature.inputs_to_lifted_tensor_constants,
    }
    read = {held[n.name] for n in used_placeholders(program.graph, outputs) if n.name in held}
    written = {f"{traced.root}.{each}" for each in changed}
    for spec, value in zip(
        signature.output_specs, program.graph.output_node().args[0], strict=True
    ):
        sources = (
            {node.name for node in used_placeholders(program.graph, [value])}
            if spec.target
            else set()
        )
        # Masking a parameter in place changes it once and for all; the reference checks that.
        if spec.kind.name == "BUFFER_MUTATION" or sources & set(signature.user_inputs):
            written.add(spec.target)
    if state := read & written:
        raise changes_state(name, (each.removeprefix(f"{traced.root}.") for each in state))
