"""A `torch.nn.Module` as named tensors in and out, refused if its answer depends on earlier calls.

Tracing and the reference both call it this way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.signature import TensorSpec
from hloflow.storage.checkpoints.wrappers import plain_names
from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.sources.read.python.state import Snapshot, changes_state
from hloflow.tasks.sources.read.python.user_model import UserModel, named_results, path_name
from hloflow.tasks.sources.read.torch.arrays import Module, Tensor, to_numpy
from hloflow.tasks.sources.read.torch.exporter import FAILED_CHECK, Traced, trace
from hloflow.tasks.sources.read.torch.lowering.graph import ROOT, used_placeholders

PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


class TorchModel:
    def __init__(self, made: UserModel) -> None:
        self.module = made.model
        with suppress(NotImplementedError):  # An exported program's mode is already fixed.
            self.module.eval()
        self._arguments = made.arguments(self.module.forward)
        leaves, self._structure = pytree.tree_flatten_with_path(self._arguments.values)
        self._leaves = {path_name(path): leaf for path, leaf in leaves}
        self.examples = {n: leaf for n, leaf in self._leaves.items() if torch.is_tensor(leaf)}
        self.state: dict[str, Tensor] = {
            **dict(self.module.named_parameters(remove_duplicate=False)),
            **dict(self.module.named_buffers(remove_duplicate=False)),
        }

    def call(self, module: Module, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Examples that aren't tensors, such as flags, stay as they are.

        An input that the module changes in place is returned too, as the caller may rely on that.
        PyTorch raises where a check fails, so a call that returns has failed none.
        """
        copies = {name: value.clone() for name, value in given.items()}
        versions = {name: value._version for name, value in copies.items()}
        leaves = [copies.get(name, leaf) for name, leaf in self._leaves.items()]
        with _no_fast_path():
            result = self._arguments.apply(module, pytree.tree_unflatten(leaves, self._structure))
        found = [(p, v) for p, v in pytree.tree_flatten_with_path(result)[0] if torch.is_tensor(v)]
        if not found:
            raise InputError(
                f"{type(self.module).__name__} returns no tensor",
                "Return a tensor, or a tuple or dict of them.",
            )
        edited = {name: value for name, value in copies.items() if value._version != versions[name]}
        outputs = named_results(found) | {FAILED_CHECK: torch.zeros((), dtype=torch.int32)}
        return outputs | {f"{name}.updated": value for name, value in edited.items()}

    def sees_through(self, keys: Collection[str]) -> bool:
        """Whether a checkpoint's keys fit better without their wrappers' prefixes."""
        return len(self.state.keys() & plain_names(keys).values()) > len(self.state.keys() & keys)

    def example_arrays(self) -> Arrays:
        return {name: to_numpy(e.cpu()) for name, e in self.examples.items() if not e.is_meta}


@contextmanager
def _no_fast_path() -> Iterator[None]:
    """`nn.TransformerEncoder` then runs as it does in training and in a trace.

    Its fast path makes nested tensors, and leaves zeros at the padded positions.
    """
    was = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was)


def _masks_as_given() -> AbstractContextManager[None]:
    """PyTorch's transformers read a mask's values to see if it is causal, only to save time."""
    return swapped(
        torch.nn.modules.transformer,
        _detect_is_causal_mask=lambda mask, is_causal=None, size=None: is_causal is True,
    )


def snapshot(module: Module) -> Snapshot:
    def attributes() -> Iterator[tuple[str, dict[str, Any]]]:
        for path, owner in module.named_modules():
            own = {key: value for key, value in vars(owner).items() if key not in _BOOKKEEPING}
            yield path, own | owner._buffers

    return Snapshot(attributes, lambda value: value._version if torch.is_tensor(value) else None)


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
