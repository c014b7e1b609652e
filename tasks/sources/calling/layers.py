"""A model's repeated layers, and hooks on the hidden state that enters and leaves each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from hloflow.spec.wiring import Layer
from hloflow.tasks.sources.calling.arrays import Module, Tensor

Tap = Callable[[str, Tensor], None]
"""Called with a probe's name and value."""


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


@contextmanager
def tapped(model: Module, layers: Iterable[str], tap: Tap) -> Iterator[None]:
    """Call `tap` with each layer's main input and output."""

    def show(probe: str, value: object) -> None:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            tap(probe, value)

    def before(layer: Layer, _: Module, args: Any, kwargs: Any) -> None:
        show(layer.input, args[0] if args else kwargs.get("hidden_states"))

    def after(layer: Layer, _: Module, args: Any, output: Any) -> None:
        show(layer.output, output[0] if type(output) in (tuple, list) and output else output)

    with ExitStack() as hooks:
        for layer in map(layer_named, layers):
            module = model.get_submodule(layer.name)
            first = module.register_forward_pre_hook(partial(before, layer), with_kwargs=True)
            hooks.enter_context(first)
            hooks.enter_context(module.register_forward_hook(partial(after, layer)))
        yield


@contextmanager
def skipped(model: Module, running: Iterable[str], left_out: Collection[str]) -> Iterator[None]:
    """The layers that are `left_out` give what the last of those `running` gave."""
    last: list[Any] = [None]
    with ExitStack() as undo:
        for module in map(model.get_submodule, running if left_out else ()):
            undo.enter_context(module.register_forward_hook(lambda *call: last.append(call[-1])))
        for module in map(model.get_submodule, left_out):
            undo.callback(vars(module).pop, "forward")
            module.forward = lambda *_, **__: last[-1]
        yield


@contextmanager
def unchanged(model: Module) -> Iterator[None]:
    """Undo what a call changes: LongRoPE replaces its buffers, and BigBird its attention."""
    held = [(vars(module), module._buffers, module._modules) for module in model.modules()]
    saved = [(part, dict(part)) for parts in held for part in parts]
    try:
        yield
    finally:
        for part, before in saved:
            part.clear()
            part.update(before)


def named_outputs(output: Any) -> dict[str, Tensor]:
    """A model's tensor results: under their keys where it has them, and `out0…` otherwise."""
    if hasattr(output, "items"):
        return {str(key): value for key, value in output.items() if torch.is_tensor(value)}
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(leaf)]
    return {f"out{index}": leaf for index, leaf in enumerate(leaves)}
