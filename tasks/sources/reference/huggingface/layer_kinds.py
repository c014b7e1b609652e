"""What each layer of the source does as it runs, so that layers which are alike can be told.

A window or a switch of RoPE may change no value in a short text. It still shows: in a layer's
settings, in which mask it is handed, or in the ops and the constants that it uses.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from hloflow.spec import digests
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.reference.huggingface.deferred import Deferred, checksum

_OWN_NUMBER = re.compile(r"(layer|block)_?(idx|id|index|num|number)$")
"""What a layer does with its number shows in its ops."""

_PLAIN = (bool, int, float, str, slice, torch.dtype, type(None))


class LayerKinds(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, model: Module) -> None:
        super().__init__()
        self._model, self._seen = model, defaultdict[str, set[str]](set)
        self._current: set[str] | None = None

    def digests(self) -> dict[str, str]:
        """For each layer that has run. The ops are a set, since the experts that run may vary."""
        return {
            name: digests.digest_of(sorted(seen), _settings(self._model.get_submodule(name)))
            for name, seen in self._seen.items()
        }

    @contextmanager
    def watching(self, layers: Sequence[str], done: Collection[str]) -> Iterator[None]:
        """One call of the model. The layers that are `done` are called, and compute nothing."""
        shared: list[Tensor] = []

        def number(tensor: Tensor) -> int:
            shared.extend([] if any(tensor is each for each in shared) else [tensor])
            return next(n for n, each in enumerate(shared) if each is tensor)

        def begin(name: str, _: Module, args: Any, kwargs: Any) -> None:
            given = [*args[1:], *(item for item in kwargs.items() if item[0] != "hidden_states")]
            handed = repr(_described(given, number))
            self._current = None if name in done else self._seen[name]
            if self._current is not None:
                self._current.add(handed)

        def end(*_: Any) -> None:
            self._current = None

        with ExitStack() as hooks, self:
            hooks.callback(end)
            for name in layers:
                layer = self._model.get_submodule(name)
                hooks.enter_context(
                    layer.register_forward_pre_hook(partial(begin, name), with_kwargs=True)
                )
                hooks.enter_context(layer.register_forward_hook(end, prepend=True))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._current is not None:
            name = getattr(func, "__name__", "")
            chosen = name == "__getitem__" and isinstance(args[1], int)  # An expert, by its number.
            self._current.add(repr((name, None if chosen else _described([args, kwargs], type))))
        return func(*args, **(kwargs or {}))


def _described(value: Any, tensor: Any) -> Any:
    """Its constants, with what the function `tensor` says in place of each tensor."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, tuple | list):
        return [_described(each, tensor) for each in value]
    if torch.is_tensor(value):
        return tensor(value)
    return value if isinstance(value, _PLAIN) else type(value).__name__


def _settings(layer: Module) -> list[Any]:
    found: list[Any] = []
    for name, module in layer.named_modules():
        own = {k: v for k, v in vars(module).items() if k[0] != "_" and not _OWN_NUMBER.search(k)}
        found.append([name, type(module).__name__, _described(own, checksum)])
    buffers = ((n, b) for n, b in layer.named_buffers() if not isinstance(b, Deferred))
    return [*found, *([name, checksum(buffer)] for name, buffer in buffers)]
