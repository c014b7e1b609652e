"""A `torch.nn.Module` as named tensors in and out: what tracing and the reference both call."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch.utils import _pytree as pytree

from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.checkpoints.torch import read_torch_file
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.read.python.user_model import UserModel, named_results, path_name
from hloflow.tasks.read.torch.arrays import Tensor, to_numpy
from hloflow.tasks.read.torch.layers import Module

PICKLES = (".pt", ".pth", ".bin", ".ckpt")


class TorchModel:
    def __init__(self, made: UserModel) -> None:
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
        if self._checkpoint and self._checkpoint.endswith(PICKLES):
            return read_torch_file(files.require(self._checkpoint))
        return open_checkpoint(self._checkpoint) if self._checkpoint else {}

    def example_arrays(self) -> Arrays:
        return {name: to_numpy(e.cpu()) for name, e in self.examples.items() if not e.is_meta}
