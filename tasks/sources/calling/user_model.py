"""What a factory returned or a `.pt2` file holds: the model, its inputs and its weights."""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hloflow.spec.errors import InputError, did_you_mean, missing_extra, some
from hloflow.spec.options import Options
from hloflow.storage.fs import files
from hloflow.tasks.base.locate import factory


@dataclass(frozen=True)
class UserModel:
    name: str
    """What messages call it."""
    model: Any
    inputs: Any
    """One example, a tuple of positional ones, or a dict of keyword ones."""
    parameters: Any
    checkpoint: str | None

    @property
    def is_torch(self) -> bool:
        return "torch" in sys.modules and isinstance(self.model, sys.modules["torch"].nn.Module)

    def arguments(self, function: Callable[..., Any], skip: int = 0) -> Arguments:
        """The examples, named as `function` names its parameters after the first `skip`."""
        if isinstance(self.inputs, Arguments):
            return self.inputs
        if isinstance(self.inputs, Mapping):
            return Arguments({str(name): value for name, value in self.inputs.items()}, 0)
        values = self.inputs if isinstance(self.inputs, tuple | list) else (self.inputs,)
        try:
            declared = list(inspect.signature(function).parameters.values())[skip:]
        except (TypeError, ValueError):
            declared = []
        names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names += (f"arg{index}" for index in range(len(names), len(values)))
        return Arguments(dict(zip(names, values, strict=False)), len(values))


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any]
    positional: int

    def apply(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        """Call with other values of the same names."""
        names = list(self.values)
        keywords = {name: values[name] for name in names[self.positional :]}
        return function(*(values[name] for name in names[: self.positional]), **keywords)


@contextmanager
def user_model(source: str, options: Options) -> Iterator[UserModel]:
    """The one function that `options.entry` names."""
    with user_models(source, options) as made:
        yield made[chosen_functions(options) or ""]


def chosen_functions(options: Options) -> str | None:
    """Of a factory that returns several."""
    return next(iter((options.entry or "").split(":")[2:]), None)


@contextmanager
def user_models(source: str, options: Options) -> Iterator[dict[str, UserModel]]:
    """By name. A lone model's is ""."""
    if not factory.is_python(source):
        if not importlib.util.find_spec("torch"):
            raise missing_extra("torch", "Reading a .pt2 file")
        from hloflow.tasks.sources.calling.archive import load

        module, examples, positional = load(source, options)
        inputs = Arguments(examples, positional)
        yield {"": UserModel(source, module, inputs, None, options.checkpoint)}
        return
    name = ":".join((options.entry or "").split(":")[:2])
    with factory.called(source, name) as result:
        if isinstance(result, Mapping) and result:
            yield {str(key): _made(f"{name}:{key}", own, options) for key, own in result.items()}
        else:
            yield {"": _made(name, result, options)}


def _made(name: str, result: Any, options: Options) -> UserModel:
    if not isinstance(result, tuple) or not 2 <= len(result) <= 4 or not callable(result[0]):
        raise InputError(
            f"{name} returned a {type(result).__name__}, and not a model with its inputs",
            "Return (model, example_inputs), and then its parameters or a checkpoint's path.",
            "For several functions, return a dict of those, by name.",
        )
    model, inputs, *rest = result
    paths = [os.fspath(each) for each in rest if isinstance(each, str | os.PathLike)]
    trees = [each for each in rest if not isinstance(each, str | os.PathLike)]
    checkpoint = options.checkpoint or (files.absolute(paths[0]) if paths else None)
    return UserModel(name, model, inputs, trees[0] if trees else None, checkpoint)


def path_name(path: Iterable[Any]) -> str:
    """A pytree's key path, JAX's or PyTorch's, joined with dots."""
    fields = ("key", "idx", "name")
    return ".".join(str(next(getattr(k, f) for f in fields if hasattr(k, f))) for k in path)


def named_results(found: Iterable[tuple[Iterable[Any], Any]]) -> dict[str, Any]:
    """A model's results by their key paths, or as `out0…` where those are only positions."""
    named = ((path_name(path), value) for path, value in found)
    return {
        name if any(map(str.isalpha, name)) else f"out{index}": value
        for index, (name, value) in enumerate(named)
    }


def check_shapes(options: Options, inputs: Iterable[str], name: str) -> None:
    known = list(inputs)
    for given in options.shapes:
        if given not in known:
            raise InputError(
                f"--input-shape names {given}, but the inputs of {name} are {some(known)}",
                did_you_mean(given, known),
            )
    if {"batch", "seq_len"} & options.model_dump(exclude_defaults=True).keys():
        raise InputError(
            f"--batch and --seq-len don't apply to {name}, whose example inputs give its shapes",
            "Change the examples, or pass --input-shape NAME=2x128, or --size for symbolic ones.",
        )
