"""A model's repeated layers, and hooks on the hidden state that enters and leaves each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from hloflow.spec.wiring import Layer
from hloflow.tasks.read.torch.arrays import Tensor

Module = Any
Tap = Callable[[str, Tensor], Tensor]
"""Given a probe's name and value, returns the value to carry on with."""


def layer_named(name: str) -> Layer:
    return Layer(name=name, input=f"{name}:in", output=f"{name}:out")


def find_layers(module: Module, path: str = "") -> list[str]:
    """The members of the outermost lists of blocks. A block has weights in modules of its own."""
    children = [(f"{path}.{name}".lstrip("."), child) for name, child in module.named_children()]
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        blocks = [name for name, child in children if _is_block(child)]
        if len(blocks) > (0 if isinstance(module, torch.nn.ModuleList) else 1):
            return blocks
    return [layer for name, child in children for layer in find_layers(child, name)]


def _is_block(module: Module) -> bool:
    if isinstance(module, torch.nn.ModuleList):
        return False
    return any(next(child.parameters(), None) is not None for child in module.children())


def _is_hidden_state(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _before(tap: Tap, probe: str, _: Module, args: Any, kwargs: Any) -> Any:
    if args and _is_hidden_state(args[0]):
        return (tap(probe, args[0]), *args[1:]), kwargs
    if not args and _is_hidden_state(kwargs.get("hidden_states")):
        return args, {**kwargs, "hidden_states": tap(probe, kwargs["hidden_states"])}
    return None


def _after(tap: Tap, probe: str, _: Module, args: Any, output: Any) -> Any:
    if _is_hidden_state(output):
        return tap(probe, output)
    if type(output) in (tuple, list) and output and _is_hidden_state(output[0]):
        return type(output)((tap(probe, output[0]), *output[1:]))
    return None


@contextmanager
def tapped(model: Module, layers: Iterable[str], tap: Tap) -> Iterator[None]:
    """Pass each layer's main input and output through `tap`."""
    with ExitStack() as hooks:
        for layer in map(layer_named, layers):
            module = model.get_submodule(layer.name)
            before, after = partial(_before, tap, layer.input), partial(_after, tap, layer.output)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        yield


def named_outputs(output: Any) -> dict[str, Tensor]:
    """A model's tensor results: under their keys where it has them, and `out0…` otherwise."""
    if hasattr(output, "items"):
        return {str(key): value for key, value in output.items() if torch.is_tensor(value)}
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(leaf)]
    return {f"out{index}": leaf for index, leaf in enumerate(leaves)}
