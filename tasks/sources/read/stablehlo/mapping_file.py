"""The file in which a user says which weight each argument takes."""

from __future__ import annotations

import itertools
import json
import os
import posixpath
import tempfile
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.signature import TensorSpec, plain_name
from hloflow.spec.text_files import MOST_TYPED_BYTES, decode_text, one_value_each
from hloflow.storage.fs import files

_UNDECIDED = "?"
_FORMAT = 'It is a JSON object like {"arg0": "dense.kernel", "arg1": null}; null keeps an input.'
_MOST_CHOICES = 20
_MOST_SHOWN = 12


def read_mapping(
    url: str, arguments: Collection[str], keys: Collection[str], function: str | None = None
) -> dict[str, str | None]:
    """For several functions, a file has an object for each `function`, or one that all share."""
    try:
        data = files.read_limited(files.require(url).url, MOST_TYPED_BYTES, "--mapping")
        text = decode_text(data, url)
        mapping = json.loads(text, object_pairs_hook=partial(one_value_each, url))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{url} isn't JSON: {error}", _FORMAT) from None
    shared = False
    if function and isinstance(mapping, dict):
        shared = not any(isinstance(each, dict) for each in mapping.values())
        mapping = mapping if shared else mapping.get(function, {})
    if not isinstance(mapping, dict) or {type(k) for k in mapping.values()} - {str, type(None)}:
        raise InputError(f"{url} isn't a mapping of arguments to weights", _FORMAT)
    spelt = {plain_name(name): name for name in arguments}
    named = (n if n in arguments else spelt.get(plain_name(n), n) for n in map(str, mapping))
    mapping = one_value_each(url, zip(named, mapping.values(), strict=True))
    mapping = {name: key for name, key in mapping.items() if name in arguments or not shared}
    undecided = [n for n, k in mapping.items() if k and k.startswith(_UNDECIDED) and k not in keys]
    if undecided:
        raise InputError(
            f"{url} isn't filled in for {some(undecided)}",
            f"Replace each entry that starts with {_UNDECIDED} by one weight's name, or by null.",
        )
    for name, key in mapping.items():
        if name not in arguments:
            raise InputError(
                f"{url} names {name}, which isn't an argument of the module",
                did_you_mean(name, arguments) or f"The arguments are {some(arguments)}.",
            )
        if key is not None and key not in keys:
            raise InputError(
                f"{url} gives {name} the weight {key}, which the checkpoint lacks",
                did_you_mean(key, keys) or f"It has {some(keys)}.",
            )
    return mapping


def ask_for_mapping(
    source: str,
    url: str,
    arguments: Mapping[str, TensorSpec],
    keys: Mapping[str, str],
    doubts: Mapping[str, Sequence[str]],
    held: str = "",
) -> InputError:
    """A refusal with a mapping to start from. `held` lists the weights, for when none could fit."""
    entries: dict[str, str | None] = {name: keys.get(name) for name in arguments}
    for name, choices in doubts.items():
        described = dtypes.describe(arguments[name].dtype, arguments[name].shape)
        entries[name] = f"{_UNDECIDED} {described}: null, or one of {some(choices, _MOST_CHOICES)}"
    (path, lines), first = _offered(source, entries), next(iter(doubts), None)
    return InputError(
        f"can't tell which weights of {url} the arguments {some(doubts)} take: "
        f"{first} could be {some(doubts[first])}, or an input"
        if first
        else f"no weight of {url} ({held}) has the name or the shape of an argument "
        f"({some(arguments) or 'there are none'})",
        *lines,
        f"Fill in {path}, which holds that, then run this again with --mapping {path}",
        mapping=path,
    )


def ask_to_confirm(
    source: str, url: str, arguments: Collection[str], keys: Mapping[str, str], evidence: str
) -> InputError:
    """A refusal with a mapping that is finished."""
    path, lines = _offered(source, {name: keys.get(name) for name in arguments})
    return InputError(
        f"the arguments' names don't say which weights of {url} they take, but {evidence}:",
        *lines,
        f"Check {path}, which holds that, then run this again with --mapping {path}",
        mapping=path,
    )


def _offered(source: str, entries: Mapping[str, str | None]) -> tuple[str, list[str]]:
    """Write a mapping. Gives its path, and its first lines."""
    text = json.dumps(entries, indent=2) + "\n"
    lines = text.splitlines()
    shown = lines if len(entries) <= _MOST_SHOWN else [*lines[: _MOST_SHOWN + 1], "  ..."]
    return _write(source, text), shown


def _write(source: str, text: str) -> str:
    """Never over another file. Returns its path."""
    stem = posixpath.basename(source).partition(".")[0] or "module"
    try:
        return _write_new(os.getcwd(), stem, text)
    except OSError:
        with files.explained("write a mapping file in", tempfile.gettempdir()):
            return _write_new(tempfile.gettempdir(), stem, text)


def _write_new(folder: str, stem: str, text: str) -> str:
    numbers = itertools.count(2)
    path = os.path.join(folder, f"{stem}.mapping.json")
    while os.path.lexists(path):
        if (info := files.stat(path)) and info.size == len(text):
            with open(path, "rb") as earlier:
                if earlier.read() == text.encode():
                    return path
        path = os.path.join(folder, f"{stem}.mapping.{next(numbers)}.json")
    with open(path, "x") as file:
        file.write(text)
    return path
