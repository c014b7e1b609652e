"""The folder that torch_xla's `save_as_stablehlo` writes: a module, and a file for each weight."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.spec.wiring import choose_function
from hloflow.storage.checkpoints.npz import read_npy
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.tasks.base.locate.model_folder import read_json
from hloflow.tasks.base.origin import Container


def functions_of(listed: Mapping[str, FileInfo]) -> list[str]:
    described = (path.removeprefix("functions/") for path in listed if path.endswith(".meta"))
    return sorted((path.removesuffix(".meta") for path in described), key="forward".__ne__)


def open_folder(url: str, listed: Mapping[str, FileInfo], options: Options) -> Container:
    path = f"functions/{choose_function(functions_of(listed), options.entry)}"
    module = ByteRange.whole(files.require(files.join(url, f"{path}.bytecode")))
    try:
        return _container(url, module, read_json(url, f"{path}.meta"), listed, options)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{files.join(url, path)}.meta isn't as torch_xla writes it: "
            f"{type(error).__name__}: {error}",
            "Save the folder again with save_as_stablehlo.",
        ) from None


def _container(
    url: str, module: ByteRange, meta: Any, listed: Mapping[str, FileInfo], options: Options
) -> Container:
    given, inputs, bound, paths = _input_names(meta.get("input_pytree_spec")), {}, {}, {}
    for index, place in enumerate(meta["input_locations"]):
        kind, position = place["type_"], int(place["position"])
        if kind == "input_arg":
            inputs[index] = given.get(position) or f"arg{position}"
        elif kind == "parameter" and options.checkpoint:
            inputs[index] = place["name"]  # So that the checkpoint's weight of that name is bound.
        else:
            key = place["name"] if kind == "parameter" else f"constants/{position}"
            bound[index], paths[key] = key, f"data/{key}" if kind == "parameter" else key
    if missing := [path for path in paths.values() if path not in listed]:
        raise InputError(
            f"{missing[0]} is missing from {url}",
            "Save it with its weights, or name them with --checkpoint.",
        )
    held = (path.removeprefix("data/") for path in listed if path.startswith("data/"))
    spare = () if options.checkpoint else (key for key in held if key not in paths)
    results = (
        _leaves(json.loads(meta["output_pytree_spec"])[1]) if meta.get("output_pytree_spec") else ()
    )
    named = dict(enumerate(results))
    count = len(meta["output_signature"])
    return Container(
        module,
        url,
        kind="torch_xla folder",
        inputs=inputs,
        bound=bound,
        variables={key: read_npy(listed[path]) for key, path in paths.items()},
        outputs={n: (len(named) == count and _spelt(named[n])) or f"out{n}" for n in range(count)},
        arrays={key: listed[path].url for key, path in paths.items()},
        unused=dict.fromkeys(spare, "tensors that torch_xla saved and its function never reads"),
    )


def _input_names(spec: str | None) -> dict[int, str]:
    """By leaf. torch_xla keeps the names of keyword arguments and of dicts' keys, and no others."""
    names = {}
    for number, (_, first, *rest) in enumerate(_leaves(json.loads(spec)[1]) if spec else ()):
        names[number] = ".".join(
            map(str, [first if isinstance(first, str) else f"arg{first}", *rest])
        )
    return names


def _spelt(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, path)) if any(isinstance(part, str) for part in path) else ""


def _leaves(node: Any) -> Iterator[tuple[str | int, ...]]:
    """The path of each leaf in one of PyTorch's serialised trees."""
    if node["type"] is None:
        yield ()
        return
    context = json.loads(node["context"]) if str(node["context"]).startswith("[") else None
    children = node["children_spec"]
    keyed = isinstance(context, list) and len(context) == len(children)
    for number, child in enumerate(children):
        key: str | int = str(context[number]) if context and keyed else number
        yield from ((key, *path) for path in _leaves(child))
