"""A `torch.nn.Module` as named tensors in and out: what tracing and the reference both call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.checkpoints.torch import read_torch_file
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.model import Query
from hloflow.tasks.read.python.made import Made, named_results, path_name
from hloflow.tasks.read.python.state import changes_state, is_unrepeatable
from hloflow.tasks.read.python.torch_state import snapshot
from hloflow.tasks.read.torch.arrays import HALVES, Tensor, to_numpy, to_torch
from hloflow.tasks.read.torch.layers import Module, tapped

_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_ORDER_NOISE = 1e-5


class TorchModel:
    def __init__(self, made: Made) -> None:
        self.module, self._checkpoint = made.model, made.checkpoint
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
        """
        copies = {name: value.clone() for name, value in given.items()}
        versions = {name: value._version for name, value in copies.items()}
        leaves = [copies.get(name, leaf) for name, leaf in self._leaves.items()]
        result = self._arguments.apply(module, pytree.tree_unflatten(leaves, self._structure))
        found = [(p, v) for p, v in pytree.tree_flatten_with_path(result)[0] if torch.is_tensor(v)]
        if not found:
            raise InputError(
                f"{type(self.module).__name__} returns no tensor",
                "Return a tensor, or a tuple or dict of them.",
            )
        edited = {name: value for name, value in copies.items() if value._version != versions[name]}
        outputs = named_results(found)
        return outputs | {f"{name}.updated": value for name, value in edited.items()}

    def stored(self) -> dict[str, LazyTensor]:
        """The checkpoint's tensors, if there is one."""
        if self._checkpoint and self._checkpoint.endswith(_PICKLES):
            return read_torch_file(files.require(self._checkpoint))
        return open_checkpoint(self._checkpoint) if self._checkpoint else {}

    def weights(self, keys: Sequence[str], shipped: Mapping[str, str]) -> dict[str, Tensor]:
        """As PyTorch has them or the checkpoint's own library reads them, in the shipped type."""
        found = dict(self.state)
        if self._checkpoint and self._checkpoint.endswith(_PICKLES):
            with files.open_read(self._checkpoint) as stream:
                found |= torch.load(stream, map_location="cpu", weights_only=True)
        else:
            for key, tensor in self.stored().items():
                if key in keys:
                    found[key] = to_torch(stock_readers.read(tensor, key))
        return {key: found[key].detach().to(getattr(torch, shipped[key])) for key in keys}

    def answer(self, query: Query, weights: Mapping[str, Tensor], layers: Sequence[str]) -> Arrays:
        """`weights` are by their names in the module."""

        def typed(tensor: Tensor, dtype: Any) -> Tensor:
            return tensor.to(torch.float32 if query.wide and dtype in HALVES else dtype)

        def tap(probe: str, value: Tensor) -> Tensor:
            if probe in query.probes:
                seen[probe] = value.clone()
            return value

        def module(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(self.module, state, args, kwargs, tie_weights=False)

        seen: dict[str, Tensor] = {}
        state = {name: typed(value, self.state[name].dtype) for name, value in weights.items()}
        # A module may change its buffers, and every query starts from the same ones.
        state |= {n: state[n].clone() for n, _ in self.module.named_buffers() if n in state}
        given = {n: typed(to_torch(query.inputs[n]), e.dtype) for n, e in self.examples.items()}
        widening = _InF32() if query.wide else nullcontext()
        with torch.no_grad(), tapped(self.module, layers, tap), widening:
            outputs = self.call(module, given)
        return {name: to_numpy(value).copy() for name, value in (seen | outputs).items()}

    def answers(
        self,
        queries: Sequence[Query],
        weights: Mapping[str, Tensor],
        layers: Sequence[str],
        name: str,
    ) -> list[Arrays]:
        """The first is asked again at the end, for state and randomness that no trace shows."""
        before = snapshot(self.module)
        found = [self.answer(query, weights, layers) for query in queries]
        last = snapshot(self.module)
        again = self.answer(queries[0], weights, layers) if queries else {}
        # A count may steer a much later call, and tracing has frozen it.
        if counts := {n for n in last.changed() if isinstance(last.value(n), int | float)}:
            raise changes_state(name, counts)
        if not all(_repeats(found[0][key], array) for key, array in again.items()):
            changed = before.changed()
            raise changes_state(name, changed) if changed else is_unrepeatable(name)
        return found

    def example_arrays(self) -> Arrays:
        return {name: to_numpy(e.cpu()) for name, e in self.examples.items() if not e.is_meta}


def _repeats(first: Array, second: Array) -> bool:
    """Threads may add in another order each time, which moves the last digits."""
    if first.tobytes() == second.tobytes():
        return True
    if first.shape != second.shape or not dtypes.named(first.dtype.name).inexact:
        return False
    a, b = (np.nan_to_num(dtypes.widened(each), posinf=0, neginf=0) for each in (first, second))
    return bool(np.abs(a - b).max() <= _ORDER_NOISE * np.abs(a).max())


class _InF32(TorchDispatchMode):  # type: ignore[misc]
    """Undoes the module's own casts to half precision, as widening its program does."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wider(value: Any) -> Any:
            if torch.is_tensor(value) and value.dtype in HALVES:
                return value.float()
            return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

        if op is torch.ops.aten._assert_tensor_metadata.default:
            return None
        args, kwargs = pytree.tree_map(wider, (args, kwargs or {}))
        return op(*args, **kwargs)
