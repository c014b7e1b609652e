"""A `torch.nn.Module` as named tensors in and out.

Tracing and the reference both call it this way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError
from hloflow.tasks.sources.calling.arrays import Module, Tensor, to_numpy
from hloflow.tasks.sources.calling.state import Snapshot
from hloflow.tasks.sources.calling.user_model import UserModel, named_results, path_name

PICKLES = (".pt", ".pth", ".bin", ".ckpt")
FAILED_CHECK = "hloflow.failed_check"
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


def snapshot(module: Module) -> Snapshot:
    def attributes() -> Iterator[tuple[str, dict[str, Any]]]:
        for path, owner in module.named_modules():
            own = {key: value for key, value in vars(owner).items() if key not in _BOOKKEEPING}
            yield path, own | owner._buffers

    return Snapshot(attributes, lambda value: value._version if torch.is_tensor(value) else None)
