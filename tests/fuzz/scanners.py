"""Fuzz a scanner with atheris: anything but a clear refusal is a finding.

    python -m tests.fuzz.scanners text|bytecode|containers -max_total_time=600

Each input is scanned, and the constants that were found are decoded.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["hloflow"]):
    from hloflow.ir.read.load import scan
    from hloflow.spec.errors import InputError
    from hloflow.spec.options import Options
    from hloflow.storage.cache import Cache
    from hloflow.tasks.base.model import ReadRequest
    from hloflow.tasks.sources.read.stablehlo.containers import opened

from tests import exports

_KINDS = {
    "text": ("text", "windows", "generic", "resource-text"),
    "bytecode": ("bytecode", "resource-bytecode", "portable", "0.9.0", "1.0.0"),
    "containers": ("gzip", "utf-16", "jax.export"),
}
_LISTS = {
    "f32": "[1.5e+00, 0x7FC00000]",
    "bf16": "[-2.0, 0xFF80]",
    "i4": "[-8, 7]",
    "ui64": "[0x10, 18446744073709551615]",
    "i1": "[true, false]",
    "complex<f32>": "[(1.0,2.0), (3.0,4.0)]",
}


def _write_seeds(kind: str, folder: Path) -> None:
    random = np.random.default_rng(0)
    for index, dtype in enumerate(("float32", "int4", "bool", "complex64", "float8_e5m2")):
        rows = 1100 if dtype == "bool" else 140 // np.dtype(dtype).itemsize
        weight = random.integers(0, 4, (rows, 8)).astype(dtype)

        def model(x: object, weight: object = weight) -> object:
            return exports.jax.lax.cond(x, lambda: weight, lambda: weight[::-1])

        for encoding in _KINDS[kind]:
            exports.write_module(folder / f"{encoding}{index}", model, True, kind=encoding)
    for index, (element, row) in enumerate(_LISTS.items() if kind == "text" else ()):
        value = f"dense<[{', '.join([row] * 300)}]> : tensor<300x2x{element}>"
        (folder / f"list{index}").write_text(f"module {{\n%0 = stablehlo.constant {value}\n}}")


def main() -> None:
    kind, *flags = sys.argv[1:]
    folder = Path(tempfile.mkdtemp(prefix="hloflow-fuzz-"))
    (folder / "corpus").mkdir()
    _write_seeds(kind, folder / "corpus")
    path = folder / "input"
    request = ReadRequest(str(path), Options(), Cache(str(folder / "cache")))

    def attempt(data: bytes) -> None:
        path.write_bytes(data)
        with contextlib.suppress(InputError), opened(request) as source:
            for payload in scan(source.span, source.name, "1.17.0").payloads:
                size = sum(len(chunk) for chunk in payload.tensor.chunks())
                assert size == payload.tensor.nbytes
        for unpacked in (folder / "cache" / "unpacked").glob("*"):
            unpacked.unlink()

    limits = ["-timeout=20", "-rss_limit_mb=1536", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *limits, *flags], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
