"""The `hloflow` command. It installs its signal handlers before any slow import."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from hloflow.cli.signals import Signals


def main(arguments: Sequence[str] | None = None) -> int:
    signals = Signals()
    try:
        from hloflow.cli.commands import run

        return run(sys.argv[1:] if arguments is None else arguments, signals)
    finally:
        signals.restore()
