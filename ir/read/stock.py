"""A source as MLIR's own parser reads it, whole: what a reference compares our reading with."""

from __future__ import annotations

import codecs
import re
import tempfile

from hloflow.ir.mlir import Module
from hloflow.ir.read import load
from hloflow.storage.fs.spans import Span

_METADATA = "\n{-#\n"
_KEY = r'("(?:[^"\\]|\\.)*"|[\w$.-]+)'
_BLOB = re.compile(rf'^\s*{_KEY}: "0x[0-9A-F]{{8}}([0-9A-F]*)"', re.MULTILINE)
_RESOURCE = re.compile(rf"dense_resource<{_KEY}>")


def parse_whole(span: Span, name: str) -> Module:
    """The module as it is written, but with its resources inline, because XLA refuses those."""
    skipped = len(codecs.BOM_UTF8) if span.part(0, 3).read() == codecs.BOM_UTF8 else 0
    # Only a file is aligned in memory as bytecode's resources need.
    with tempfile.NamedTemporaryFile() as copy:
        for chunk in span.part(skipped, span.size - skipped).chunks():
            copy.write(chunk)
        copy.flush()
        module = load.parse_file(copy.name, name)
    # Printed so, large inline constants become resources with this one name, and blobs vanish.
    outline = module.operation.get_asm(large_elements_limit=16, large_resource_limit=0)
    if not set(_RESOURCE.findall(outline)) - {"__elided__"}:
        return module
    text = module.operation.get_asm(enable_debug_info=True)
    code, _, metadata = text.rpartition(_METADATA)
    blobs = dict(_BLOB.findall(metadata))

    def inline(found: re.Match[str]) -> str:
        return f'dense<"0x{blobs[found[1]]}">' if blobs.get(found[1]) else "dense<>"

    return load.parse_as_written(_RESOURCE.sub(inline, code).encode(), name)
