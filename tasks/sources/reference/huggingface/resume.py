"""Running some of a model's layers, from where another process left off.

The model's own `forward` runs from its start, so it makes its own masks and rotary tables. Only the
layers that are already done are stood in for: the last gives what it gave then, and the others give
NaN, so that nothing can depend on them unnoticed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from hloflow.spec.dtypes import Arrays, nested, under
from hloflow.tasks.sources.calling.arrays import Module, Tensor, to_numpy, to_torch

_KINDS = (torch.Tensor, tuple, list)


def _list_of(layer: str) -> str:
    return layer.rpartition(".")[0]


class Passage:
    """One batch's way through the layers, as the arrays that another process needs to go on."""

    def __init__(self, state: Arrays) -> None:
        self._forms, self._last = under("form", state), under("last", state)
        """For each layer that is done, the kind, length and shape of its result."""
        self._beside = under("beside", state)
        """The other tensors in the last one's result, such as T5's position bias, by position."""
        self._lookups, self._looked_up = under("lookup", state), 0
        self.done, self._sound, self._begun = frozenset(self._forms), True, False
        self._next: dict[str, str] = {}

    def lookup(self, compute: Callable[[], Tensor]) -> Tensor:
        """The rows of an embedding in front of the layers are read only the first time."""
        if self._begun:  # It may be inside a layer, which a later stretch doesn't run.
            return compute()
        key, self._looked_up = str(self._looked_up), self._looked_up + 1
        if key not in self._lookups:
            self._lookups[key] = to_numpy(compute())
        return to_torch(self._lookups[key].copy())

    @contextmanager
    def through(self, model: Module, layers: Sequence[str]) -> Iterator[None]:
        in_lists = pairwise(sorted(layers, key=_list_of))
        self._next = {a: b for a, b in in_lists if _list_of(a) == _list_of(b)}
        with ExitStack() as undo:
            for name in layers:
                layer = model.get_submodule(name)
                undo.enter_context(layer.register_forward_pre_hook(self._begin))
                if name in self.done:
                    undo.callback(vars(layer).pop, "forward")
                    layer.forward = partial(self._stand_in, name, self._last, self._beside)
                else:
                    undo.enter_context(layer.register_forward_hook(partial(self._note, name)))
            yield

    def _begin(self, *_: Any) -> None:
        self._begun = True

    def _stand_in(self, name: str, last: Arrays, beside: Arrays, *_: Any, **__: Any) -> Any:
        (kind, length, *shape), [(which, given)] = self._forms[name].tolist(), last.items()
        hidden = to_torch(given.copy())
        hidden = hidden if name == which else hidden.new_full((), torch.nan).expand(shape)
        others = {int(at): to_torch(array) for at, array in beside.items() if name == which}
        return _KINDS[kind]([hidden, *map(others.get, range(1, length))]) if kind else hidden

    def _note(self, name: str, _: Module, args: Any, output: Any) -> None:
        kind = _KINDS.index(type(output)) if type(output) in _KINDS else 0
        hidden = output[0] if kind and output else output
        # Lists that take turns, as XLM's do, are parts of layers, whose residual passes them by.
        due = (self._next.get(before, name) for before in self._last)
        self._sound &= all(_list_of(each) == _list_of(name) for each in due)
        if name in self._forms or not torch.is_tensor(hidden) or not hidden.is_floating_point():
            self._sound = False
            return
        self._forms[name] = np.array([kind, len(output) if kind else 1, *hidden.shape])
        self._last = {name: to_numpy(hidden.clone())}
        rest = enumerate(output[1:] if kind else (), 1)
        self._beside = {
            str(at): to_numpy(each.clone()) for at, each in rest if torch.is_tensor(each)
        }

    def state(self) -> Arrays:
        """After a layer that runs twice, or gives what can't be kept, the next starts again."""
        kept = nested("form", self._forms) | nested("last", self._last)
        kept |= nested("beside", self._beside)
        return (kept if self._sound else {}) | nested("lookup", self._lookups)
