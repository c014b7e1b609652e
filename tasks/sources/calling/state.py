"""The state that a call changes in a model. A bundle can't do that, as its weights are fixed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from hloflow.spec.errors import InputError, some

_DEEPEST = 4
_PLAIN = (bool, int, float, str, type(None))


def changes_state(model: str, names: Iterable[str]) -> InputError:
    return InputError(
        f"a call of {model} changes its state ({some(sorted(names))}), which the next call reads",
        "A bundle's weights never change. Have the model take that state as an input and return "
        "the new one, or put it in a mode that leaves it alone.",
    )


def draws_random_numbers(model: str, source: str) -> InputError:
    return InputError(
        f"{model} draws random numbers from {source}, so no two calls give the same answer",
        "Turn that off for inference, or pass the noise (in JAX, or a key) as an input.",
    )


def is_unrepeatable(model: str) -> InputError:
    return InputError(
        f"{model} computes something else when it is called again: it draws random numbers, or "
        "keeps state outside its weights",
        "Have it take that noise or state as an input, and return the new state.",
    )


class Snapshot:
    """The attributes of some modules, with those of the containers and objects that they hold."""

    def __init__(
        self,
        attributes: Callable[[], Iterable[tuple[str, Mapping[str, Any]]]],
        version: Callable[[Any], object] = lambda _: None,
    ) -> None:
        """`attributes` gives each module's path and its own. `version` counts a value's edits."""
        self._attributes, self._version = attributes, version
        self.before = self._take()

    def value(self, name: str) -> Any:
        return self.before[name][0] if name in self.before else None

    def _take(self) -> dict[str, tuple[Any, object]]:
        return {
            name: (leaf, self._version(leaf))
            for path, own in self._attributes()
            for key, value in own.items()
            for name, leaf in _leaves(f"{path}.{key}".lstrip("."), value, _DEEPEST)
        }

    def changed(self) -> set[str]:
        """What has been added, removed, replaced or edited since."""
        now = self._take()
        kept = now.keys() & self.before.keys()
        return (now.keys() ^ self.before.keys()) | {
            name for name in kept if not _same(self.before[name], now[name])
        }


def _same(old: tuple[Any, object], new: tuple[Any, object]) -> bool:
    plain = isinstance(old[0], _PLAIN) and isinstance(new[0], _PLAIN)
    return (old[0] is new[0] or (plain and old[0] == new[0])) and old[1] == new[1]


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    inner: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        inner = value.items()
    elif isinstance(value, list | tuple | deque):
        inner = enumerate(value)
    elif not (callable(value) or hasattr(type(value), "shape") or isinstance(value, ModuleType)):
        inner = getattr(value, "__dict__", {}).items()
    yield name, value
    for key, each in inner if depth else ():
        yield from _leaves(f"{name}.{key}", each, depth - 1)
