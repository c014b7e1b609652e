"""Names for stages, in the source's own words, so that a failure says where to look."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from hloflow.ir.mlir import Op
from hloflow.spec.wiring import Operand

_NUMBERED_PREFIX = re.compile(r"(.*?\d[^./]*)[./]")
_SCOPE = re.compile(r'loc\("(?:jit\([^"]*?\)/)*([^"]*?\d[^"/]*)/')


def name_stages(
    layers: Sequence[Sequence[str]],
    operands: Sequence[Sequence[Operand]],
    ops: Sequence[Sequence[Op]],
) -> list[str]:
    """A distinct name for each stage: from its layers, else its weights, else its locations."""
    names: dict[str, None] = {}
    for index, (held, taken, inside) in enumerate(zip(layers, operands, ops, strict=True)):
        weights = [operand for operand in taken if operand.kind == "weight"]
        name = _range(held) or _from_weights(weights) or _from_scopes(inside) or f"stage{index}"
        names[name if name not in names else f"{name} (stage {index})"] = None
    return list(names)


def _range(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return "..".join(dict.fromkeys(distinct[:1] + distinct[-1:]))


def _from_weights(weights: Sequence[Operand]) -> str:
    if steps := [f"layer {weight.index}" for weight in weights if weight.index is not None]:
        return _range(steps)
    paths = [weight.name for weight in weights]
    numbered = [match[1] for path in paths if (match := _NUMBERED_PREFIX.match(path))]
    owners = [re.split(r"[./](?=[^./]*$)", path)[0] for path in paths if re.search("[./]", path)]
    return _range(numbered or owners)


def _from_scopes(ops: Sequence[Op]) -> str:
    sample = ops[:: len(ops) // 64 + 1]  # Printing a location is slow.
    scopes = Counter(match[1] for op in sample if (match := _SCOPE.match(str(op.location))))
    return scopes.most_common(1)[0][0] if scopes else ""
