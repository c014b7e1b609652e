"""A source named `package.module:factory`: finding its file, and later calling it.

A job knows it as the module's file, with the dotted name as `--entry`, so whatever checks, digests
or records a source's files needs to know nothing more.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from hloflow.spec.errors import HloflowError, InputError, did_you_mean
from hloflow.storage.fs import files
from hloflow.tasks.base.process import vector_math
from hloflow.tasks.base.process.attributes import swapped

_NAME = re.compile(r"(?P<folder>.*/)?(?P<module>[\w-]+(\.\w+)*):(?P<factory>[^\W\d]\w*)")
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = Path(os.__file__).parent


def is_python(source: str) -> bool:
    """Whether converting it runs the user's code, before or after it is located."""
    named = _NAME.fullmatch(source) and not os.path.exists(source)
    return not files.is_remote(source) and bool(named or source.endswith(".py"))


def locate(source: str, entry: str | None) -> tuple[str, str]:
    """The module's file and `module:factory`. Nothing is imported.

    The functions that `entry` chooses, of a factory that returns several, follow a second colon.
    A leading folder is where to look first; a job file's sources have the file's own.
    """
    if source.endswith(".py"):
        path = files.require(files.absolute(source)).url
        if not entry:
            raise InputError(
                f"{source} is Python code, and no factory in it is named",
                f"Name the function that builds the model, as in {source}:build.",
            )
        return path, entry if ":" in entry else f"{Path(path).stem}:{entry}"
    name = _NAME.fullmatch(source)
    assert name
    folder, module = files.absolute(name["folder"] or "."), name["module"]
    if module.endswith(".py") and os.path.isfile(os.path.join(folder, module)):
        module = module.removesuffix(".py")
    top, *rest = module.split(".")
    places = [Path(root, top) for root in (folder, *filter(None, sys.path))]
    if top not in sys.modules and (found := importlib.util.find_spec(top)):  # An editable install.
        places += map(Path, found.submodule_search_locations or [])
    for place in (place.joinpath(*rest) for place in places):
        for file in (place / "__init__.py", place.with_name(f"{place.name}.py")):
            if file.is_file():
                chosen = entry.split(":")[2:] if entry and ":" in entry else filter(None, [entry])
                return files.absolute(str(file)), ":".join((module, name["factory"], *chosen))
    raise InputError(
        f"there is no Python module {module} in {folder} or among the installed packages",
        "Run this from the folder that holds it, or name its file, as in path/to/model.py:build.",
    )


@contextmanager
def called(path: str, entry: str) -> Iterator[Any]:
    """What the factory returns. Its modules are forgotten afterwards, as this process is reused."""
    module, name, *_ = entry.split(":")
    depth = module.count(".") + path.endswith("/__init__.py")
    root = Path(path).parents[min(depth, len(Path(path).parents) - 1)]
    with _imported_afresh(root, module.partition(".")[0]):
        with explained(f"importing {module}"):
            imported = importlib.import_module(module)
        if os.path.realpath(getattr(imported, "__file__", None) or "") != os.path.realpath(path):
            raise InputError(
                f"importing {module} gives another module than {path}", "Rename that file."
            )
        if not callable(factory := getattr(imported, name, None)):
            offered = (each for each, value in vars(imported).items() if callable(value))
            raise InputError(
                f"{path} has no function {name}",
                did_you_mean(name, offered) or "Name a function that takes no arguments.",
            )
        with explained(f"calling {module}:{name}"):
            vector_math.settle()
            _seed()
            made = factory()
        yield made


@contextmanager
def _imported_afresh(root: Path, package: str) -> Iterator[None]:
    """Inside, the user's modules are read from their source. Afterwards, they are forgotten."""
    before, search_path = set(sys.modules), list(sys.path)
    cached = importlib.machinery.SourceFileLoader.get_code

    def get_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        """Bytecode is trusted by a file's size and second, which an edit may leave as they were."""
        if _is_library(Path(loader.path)):
            return cached(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        # Python has a switch against writing bytecode, and none against reading it.
        with swapped(importlib.machinery.SourceFileLoader, get_code=get_code):
            yield
    finally:
        _forget(set(sys.modules) - before, package)
        sys.path[:] = search_path


def _forget(new: set[str], package: str) -> None:
    """The factory's own package, and all that isn't installed, wherever it was found."""
    places = {name: _places(sys.modules[name]) for name in new}
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    # A package with native code, such as a framework's own checkout, can't be imported twice.
    kept = {"hloflow"} | {
        name.partition(".")[0]
        for name in list(sys.modules)
        if any(place.endswith(suffixes) for place in _places(sys.modules[name]))
    }
    for name in new:
        top = name.partition(".")[0]
        own = any(os.path.isabs(place) and not _is_library(Path(place)) for place in places[name])
        if (own or top == package) and top not in kept:
            del sys.modules[name]


def _places(module: object) -> list[str]:
    """A module's file, or the folders of a package that has none."""
    held = getattr(module, "__dict__", {})
    if file := held.get("__file__"):
        return [str(file)]
    return list(getattr(held.get("__spec__"), "submodule_search_locations", None) or ())


def _is_library(path: Path) -> bool:
    return path.is_relative_to(_STANDARD) or bool(_INSTALLED.intersection(path.parts))


def _seed() -> None:
    """A factory is called once to convert and again to validate, and must give the same model."""
    for name, seed in (("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")):
        if name in sys.modules or name != "torch":
            getattr(importlib.import_module(name), seed)(0)


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """A failure of the user's own code, as one error that says where it happened."""
    try:
        yield
    except (HloflowError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = str(Path(__file__).parent)
        own = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in frames
            if not frame.filename.startswith(("<", ours)) and not _is_library(Path(frame.filename))
        ]
        cause = (str(error).strip().splitlines() or [""])[0][:300]
        raise InputError(
            f"{doing} failed{own[-1] if own else ''}: {type(error).__name__}: {cause}",
            "Check that it works in Python by itself; docs/python-models.md says what it must do.",
        ) from None
