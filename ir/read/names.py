"""The names of a module's arguments, results and ops."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op
from hloflow.spec.signature import path_of

_NAME_ATTRIBUTES = (
    "jax.arg_info",
    "jax.result_info",
    "mhlo.name",
    "torch.name",
    "iree.abi.name",
    "onnx.name",
    "ml_program.identifier",
    "tf._user_specified_name",
    "tf_saved_model.index_path",
)
_JAX_WRAPPER = re.compile(r"p?jit(\(.*\)|:)?")
_JAX_WRAPPED = "_wrapped_jax_export_main"


def constant_name(constant: Op) -> str | None:
    """Its location's name, less the `jit(f)` parts that JAX puts in every one."""
    parts = (edits.name_in(constant.location) or "").split("/")
    return "/".join(part for part in parts if not _JAX_WRAPPER.fullmatch(part)) or None


def _name_among(attributes: edits.Attributes) -> str | None:
    for key in _NAME_ATTRIBUTES:
        found = attributes.get(key)
        parts: list[Any] = list(found) if isinstance(found, ir.ArrayAttr) else [found]
        if parts and all(isinstance(part, ir.StringAttr) for part in parts):
            return ".".join(part.value_bytes.decode() for part in parts) or None
    return None


def argument_names(module: Module) -> list[str | None]:
    """The name of each argument of `main`, where it has one."""
    functions = mlir.functions(module)
    names = _own_names(functions[mlir.ENTRY])
    if _JAX_WRAPPED in functions:
        # jax.export's wrapper has nameless arguments, and hands them to the function with names.
        inner = _own_names(functions[_JAX_WRAPPED])
        for position, argument in enumerate(mlir.body(functions[mlir.ENTRY]).arguments):
            for user, handed in edits.users(argument):
                if user.name == "func.call" and mlir.callees(user) == [_JAX_WRAPPED]:
                    names[position] = names[position] or inner[handed]
                    break
    return names


def argument_scopes(module: Module) -> list[list[tuple[str, ...]]]:
    """For each argument of `main`, the named scopes of the ops that use it."""
    functions = mlir.functions(module)

    def scopes(value: mlir.Value) -> Iterator[tuple[str, ...]]:
        for user, position in edits.users(value):
            yield tuple((edits.name_in(user.location) or "").split("/")[:-1])
            if user.name == "func.call":
                yield from scopes(mlir.body(functions[mlir.callees(user)[0]]).arguments[position])

    return [list(set(scopes(value))) for value in mlir.body(functions[mlir.ENTRY]).arguments]


def _own_names(function: Op) -> list[str | None]:
    pairs = zip(mlir.body(function).arguments, edits.argument_attributes(function), strict=True)
    return [_name_among(listed) or edits.name_in(value.location) for value, listed in pairs]


def result_names(function: Op) -> list[str | None]:
    """The name of each result: `logits` for JAX's `result['logits']`, and none for `result[0]`."""
    names = []
    for attributes in edits.result_attributes(function):
        name = _name_among(attributes)
        if name and "jax.result_info" in attributes:
            path = path_of(re.sub(r"^result(?=$|[\[.])", "", name))
            name = None if all(part.isdecimal() for part in path) else ".".join(path)
        names.append(name)
    return names


def name_ops(main: Op) -> None:
    """Give each op a probe, so that a reference can report what it computes."""
    for position, op in enumerate(mlir.operations(mlir.body(main))[:-1]):
        op.attributes[edits.PROBE] = ir.StringAttr.get(f"op{position}")


class UniqueNames:
    """Hands out names, with a number added to one that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 0
        return name


def complete(names: Sequence[str | None], fallbacks: Sequence[str]) -> list[str]:
    """Distinct names. One that several values share names none of them."""
    counts = Counter(names)
    own = [name if counts[name] == 1 else None for name in names]
    unique = UniqueNames(name for name in own if name)
    return [name or unique.claim(other) for name, other in zip(own, fallbacks, strict=True)]
