"""Results on stdout, as text for people or as one JSON object."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names come from users' files, and must not drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Output(NamedTuple):
    document: dict[str, Any]
    lines: Iterable[str]
    failure: Exception | None = None
    """Raised after the lines. With --json its details take the document's place."""

    def show(self, as_json: bool) -> None:
        if not as_json:
            print(printable("\n".join(self.lines)), flush=True)
        if self.failure:
            raise self.failure
        if as_json:
            print(json.dumps(self.document, indent=1), flush=True)


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def columns(rows: Iterable[Sequence[object]], indent: str = "  ") -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (map(str.ljust, row, widths) for row in cells)
    return [(indent + "  ".join(row)).rstrip() for row in padded]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def short_path(url: str) -> str:
    """Relative to the current folder where it lies below that."""
    return url.removeprefix(os.getcwd() + os.sep)
