"""How large and how deep a module may be. Each limit is far above what real exports have."""

from __future__ import annotations

from hloflow.spec.errors import InputError
from hloflow.spec.sizes import MIB, format_size

MAX_OPS = 1_000_000
"""Ops in a module, before and after its calls are inlined."""

MAX_NESTING = 100
"""Regions and calls inside one another."""

MAX_BRACKETS = 400
"""Brackets open at once in text, which the stock parser follows by recursion."""

MAX_SKELETON_BYTES = 512 * MIB
"""What is left of a file without its large constants."""


def too_many_ops(name: str, when: str = "") -> InputError:
    return InputError(
        f"{name} has more than {MAX_OPS:,} ops{when}, which is the limit",
        "Export repeated layers as a loop (lax.scan), or export the model in parts.",
    )


def too_deep(where: str, what: str, limit: int) -> InputError:
    return InputError(
        f"{where}: {what} are nested more than {limit} deep, which is the limit",
        "No exporter nests so deep. Check that the file is what you meant, or flatten it.",
    )


def too_large(name: str) -> InputError:
    return InputError(
        f"{name} holds more than {format_size(MAX_SKELETON_BYTES)} besides its constants, "
        "which is the limit",
        "Export it without debug information, and with weights as constants or arguments.",
    )
