"""The order in which stages run, and when their values can go. Pure bookkeeping."""

from __future__ import annotations

from hloflow.spec.wiring import StagedFunction

Key = tuple[str, str]
"""An operand's kind and name."""


def releases(function: StagedFunction) -> list[list[Key]]:
    """For each stage, the inputs and values that nothing needs after it."""
    last: dict[Key, int] = {}
    for number, stage in enumerate(function.stages):
        last.update({(a.kind, a.name): number for a in stage.arguments if a.kind != "weight"})
        last.update({("value", spec.name): number for spec in stage.outputs})
    for name in function.results:
        last.pop(("value", name), None)
    found: list[list[Key]] = [[] for _ in function.stages]
    for key, number in last.items():
        found[number].append(key)
    return found


def interleave(function: StagedFunction, steps: int) -> list[tuple[int, int]]:
    """Stages and steps, such that a stage does every step at once wherever the cache allows.

    A step can go ahead of the one before only when that is done with the tensor it overwrites.
    """
    count = len(function.stages)
    if steps == 1:
        return [(number, 0) for number in range(count)]
    touched = [
        {*(a.name for a in stage.arguments), *(s.name for s in stage.outputs)} & {*function.cache}
        for stage in function.stages
    ]
    last = {name: number for number, names in enumerate(touched) for name in names}
    order, start, end = [], 0, 0
    for number, names in enumerate(touched):
        end = max(end, number, *(last[name] for name in names))
        if number == end:
            order += [(stage, step) for step in range(steps) for stage in range(start, end + 1)]
            start = end + 1
    return order
