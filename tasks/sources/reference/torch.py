"""A PyTorch module as its own reference: made again, and run eagerly."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes
from hloflow.tasks.base.locate import factory
from hloflow.tasks.base.model import Oracle, Query
from hloflow.tasks.base.origin import TorchOrigin
from hloflow.tasks.sources.calling.arrays import HALVES, Tensor, to_numpy, to_torch
from hloflow.tasks.sources.calling.layers import tapped
from hloflow.tasks.sources.calling.state import changes_state, is_unrepeatable
from hloflow.tasks.sources.calling.torch_model import PICKLES, TorchModel, snapshot
from hloflow.tasks.sources.calling.user_model import user_model
from hloflow.tasks.sources.reference.unwrapping import without_wrappers

_ORDER_NOISE = 1e-5


@dataclass(frozen=True)
class TorchOracle(Oracle):
    origin: TorchOrigin
    shipped: Mapping[str, str]
    quantised: Mapping[str, LazyTensor]

    def examples(self) -> Arrays | None:
        with user_model(self.origin.source, self.origin.options) as made:
            return TorchModel(made).example_arrays()

    def checksums(self, names: Collection[str] | None = None, last: bool = True) -> dict[str, str]:
        with user_model(self.origin.source, self.origin.options) as made:
            weights = self._weights(TorchModel(made), made.checkpoint)
            return {key: digests.checksum([as_bytes(to_numpy(w))]) for key, w in weights.items()}

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        """The first runs again at the end, to find state and randomness that no trace shows."""
        with user_model(self.origin.source, self.origin.options) as made:
            model = TorchModel(made)
            weights = self._weights(model, made.checkpoint)
            weights |= {key: to_torch(values.read()) for key, values in self.quantised.items()}
            with factory.explained(f"running {made.name} on the validation inputs"):
                before = snapshot(model.module)
                found = [self._run(model, weights, query) for query in queries]
                last = snapshot(model.module)
                again = self._run(model, weights, queries[0]) if queries else {}
            # A counter may affect a much later call, and tracing has made it a constant.
            if counts := {n for n in last.changed() if isinstance(last.value(n), int | float)}:
                raise changes_state(made.name, counts)
            if not all(_repeats(found[0][key], array) for key, array in again.items()):
                changed = before.changed()
                raise changes_state(made.name, changed) if changed else is_unrepeatable(made.name)
            return found

    def _weights(self, model: TorchModel, checkpoint: str | None) -> dict[str, Tensor]:
        """As PyTorch has them or the checkpoint's own library reads them, in the shipped type."""
        found = dict(model.state)
        if checkpoint and checkpoint.endswith(PICKLES):
            with files.open_read(checkpoint) as stream:
                state = torch.load(stream, map_location="cpu", weights_only=True)
            state = {str(key): value for key, value in state.items() if torch.is_tensor(value)}
            found |= {name: state[key] for key, name in _names(model, state).items()}
        elif checkpoint:
            stored = open_checkpoint(checkpoint)
            for key, name in _names(model, stored).items():
                if name in self.shipped:
                    found[name] = to_torch(stock_readers.read(stored[key], key))
        return {key: found[key].detach().to(getattr(torch, t)) for key, t in self.shipped.items()}

    def _run(self, model: TorchModel, weights: Mapping[str, Tensor], query: Query) -> Arrays:
        def typed(tensor: Tensor, dtype: Any) -> Tensor:
            return tensor.to(torch.float32 if query.wide and dtype in HALVES else dtype)

        def tap(probe: str, value: Tensor) -> None:
            if probe in query.probes:
                seen[probe] = value.clone()

        def module(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(model.module, state, args, kwargs, tie_weights=False)

        seen: dict[str, Tensor] = {}
        state = {
            n: typed(weights[key], model.state[n].dtype) for n, key in self.origin.keys.items()
        }
        # A module may change its buffers, and every query starts from the same ones.
        state |= {n: state[n].clone() for n, _ in model.module.named_buffers() if n in state}
        given = {n: typed(to_torch(query.inputs[n]), e.dtype) for n, e in model.examples.items()}
        widening = _InF32() if query.wide else nullcontext()
        with torch.no_grad(), tapped(model.module, self.origin.layers, tap), widening:
            outputs = model.call(module, given)
        return {name: to_numpy(value).copy() for name, value in (seen | outputs).items()}


def _names(model: TorchModel, keys: Collection[str]) -> dict[str, str]:
    """The module's name for each key. It may itself have a part that is named like a wrapper."""
    as_saved = {key: key for key in keys}
    fitting = max(
        as_saved, without_wrappers(as_saved), key=lambda own: len(own.keys() & model.state)
    )
    return {key: name for name, key in fitting.items()}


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
