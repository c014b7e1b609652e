"""What an export's description adds to its functions: their roles, and where they take text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hloflow.runtime.arguments import require_static
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.generation import LOGITS
from hloflow.spec.signature import TOKEN, TensorSpec, path_of
from hloflow.spec.wiring import Role, TextInputs
from hloflow.tasks.base.locate.exports import DecodeTable, Description
from hloflow.tasks.base.model import Function


def with_roles(
    functions: Mapping[str, Function], description: Description, url: str
) -> dict[str, Function]:
    found = dict(functions)
    if not (description.prefill and description.decode):
        return found
    tables: dict[Role, DecodeTable] = {"prefill": description.prefill, "decode": description.decode}
    names = {role: table.function or role for role, table in tables.items()}
    for role, name in names.items():
        if name not in functions or len({*names.values()}) == 1:
            others = some(n for n, each in functions.items() if not each.size_of)
            raise InputError(
                f"{url}: [{role}] needs a function {name} of its own, and the job has {others}",
                'Name one there with function = "...", and include it in any --entry.',
            )
    require_static([spec for name in names.values() for spec in functions[name].inputs])
    started = {each.key for each in functions[names["prefill"]].state}
    if not started & {each.key for each in functions[names["decode"]].state}:
        raise InputError(
            f"{url}: no output of {names['prefill']} is known to be an input of {names['decode']}",
            'Pair them under [state], like cache = "new_cache".',
        )
    for role, name in names.items():
        for key, function in functions.items():
            if name in (key, function.size_of):
                decode = functions[names["decode"]]
                context = _context(
                    description, (function if role == "decode" else decode).sizes, url
                )
                text = _text(function, role, tables[role], context, f"{url}: [{role}]")
                found[key] = replace(function, role=role, text=text)
    return found


def _context(description: Description, sizes: Mapping[str, int], url: str) -> int:
    if isinstance(description.context, int):
        return description.context
    if description.context is None or description.context not in sizes:
        raise InputError(
            f"{url}: context is {description.context}, which is no dimension of its decode",
            "Write a number with no quotes" + (f", or one of {some(sizes)}." if sizes else "."),
        )
    return sizes[description.context]


def _named(wanted: str, specs: Sequence[TensorSpec], kind: str, where: str) -> TensorSpec:
    """As a caller may, it may leave out a name's first part."""
    path, names = path_of(wanted), [spec.name for spec in specs]
    own = [s for s in specs if path_of(s.name) == path] or [
        s for s in specs if path_of(s.name)[1:] == path
    ]
    if len(own) != 1:
        raise InputError(
            f"{where} names the {kind} {wanted}, which its function doesn't have",
            f"{did_you_mean(wanted, names)} The {kind}s are {some(names, 10)}.".strip(),
        )
    return own[0]


def _text(
    function: Function, role: Role, table: DecodeTable, context: int, where: str
) -> TextInputs:
    fields = table.model_dump(exclude={"function", "logits"}, exclude_none=True)
    given = {key: _named(name, function.inputs, "input", where) for key, name in fields.items()}
    state = {name for each in function.state for name in (each.name, each.key)}
    floats = [
        s
        for s in function.outputs
        if s.name not in state and s.dtype != TOKEN and dtypes.named(s.dtype).inexact
    ]
    only = floats[0].name if len(floats) == 1 else LOGITS
    logits = _named(table.logits or only, function.outputs, "output", where)
    taken = {spec.name for spec in given.values()}
    if left := [
        s.name for s in function.inputs if s.name not in taken | state and s.dtype != TOKEN
    ]:
        raise InputError(
            f"{where} doesn't say what {some(left)} should be",
            "Each input must be the tokens, the positions, the length, the mask, or state.",
        )
    shape = given["tokens"].static_shape or ()
    tokens = math.prod(shape)
    rows = tokens // shape[-1] if role == "prefill" and shape else tokens
    vocabulary = (logits.static_shape or (0,))[-1]
    counts = {"positions": (tokens, tokens // rows), "length": (rows, 1)}
    for key, spec in given.items():
        sized = math.prod(spec.static_shape or ()) in counts.get(
            key, (math.prod(spec.static_shape or ()),)
        )
        fits = key != "tokens" or (
            len(shape) in (1, 2) if role == "prefill" else shape[1:] in ((), (1,))
        )
        integer = dtypes.named(spec.dtype).kind in ("int", "uint") or (key == "mask" and spec.shape)
        if not (sized and fits and integer) or len(taken) < len(given):
            raise _misfit(where, key, spec)
    if vocabulary < 2 or math.prod(logits.static_shape or ()) not in (
        rows * vocabulary,
        tokens * vocabulary,
    ):
        raise _misfit(where, "logits", logits)
    return TextInputs(
        **{key: spec.name for key, spec in given.items()}, logits=logits.name, context=context
    )


def _misfit(where: str, key: str, spec: TensorSpec) -> InputError:
    return InputError(
        f"{where} gives {spec.name} as the {key}, and it is "
        + dtypes.describe(spec.dtype, spec.shape),
        "docs/several-functions.md gives the type and the shape that each may have.",
    )
