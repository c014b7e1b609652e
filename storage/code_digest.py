"""Our own code as a part of a cache key, so that changing it never leaves a stale entry in use."""

import functools
import importlib.util
import re
from pathlib import Path

from hloflow.spec import digests

_IMPORT = re.compile(r"^ *from (hloflow\.[\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def code_digest(module: str) -> str:
    """Of a module, and all of ours that it imports by any route. None of them is imported."""
    sources: dict[Path, str] = {}
    waiting = [_file(module)]
    if not waiting[0]:
        raise ModuleNotFoundError(module)
    while waiting:
        if (path := waiting.pop()) and path not in sources:
            sources[path] = path.read_text(encoding="utf-8")
            for parent, names in _IMPORT.findall(sources[path]):
                inner = (f"{parent}.{name}" for name in re.findall(r"\w+", names))
                waiting += map(_file, (parent, *inner))
    return digests.digest_of(sorted(sources.values()))


@functools.cache
def _file(module: str) -> Path | None:
    _, layer, *names = module.split(".")
    spec = importlib.util.find_spec(f"hloflow.{layer}")
    assert spec and spec.origin
    stem = Path(spec.origin).parent.joinpath(*names)
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)
