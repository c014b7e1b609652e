"""Finding a module's large constants without parsing it or holding them in memory."""

from __future__ import annotations

from hloflow.ir.scan.bytecode import MAGIC, scan_bytecode
from hloflow.ir.scan.skeleton import Skeleton
from hloflow.ir.scan.text import scan_text
from hloflow.storage.fs.spans import Span


def scan(span: Span, name: str, newest: str) -> Skeleton:
    """Text or bytecode, which messages call `name`. `newest` is the last StableHLO we read."""
    with span.open() as reader:
        if reader.read(0, len(MAGIC)) == MAGIC:
            return scan_bytecode(reader, name, newest)
        return scan_text(reader, name)
