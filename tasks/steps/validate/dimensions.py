"""Whether a call may be padded or divided along a dimension. The source is compared with itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from hloflow.runtime import padding, sizes
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import HloflowError, ValidationError
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import Allowance, Dimension, sized_name
from hloflow.tasks.base.model import Query
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.validate.cases import CARRIED, InputCase
from hloflow.tasks.steps.validate.running import RunningTask


def allowances(
    task: RunningTask, cases: Sequence[InputCase], truth: Mapping[str, Arrays]
) -> dict[str, Allowance | None]:
    """For a function at its largest. What holds there is taken to hold at its smaller sizes."""
    main, drawn = task.coverage.routes[-1].main, [case for case in cases if case.drawn]
    if main.size_of or not drawn:
        return {}
    carried = [case for case in cases if case.name == CARRIED]
    return {each.name: _allowed(task, each, drawn, carried, truth) for each in main.dimensions}


def _allowed(
    task: RunningTask,
    dimension: Dimension,
    drawn: Sequence[InputCase],
    carried: Sequence[InputCase],
    truth: Mapping[str, Arrays],
) -> Allowance | None:
    route, oracle = task.coverage.routes[-1], task.opened.oracle
    main, own = route.main, route.main_name
    other = sized_name(own, main.sizes | {dimension.name: dimension.checked_at})
    if not oracle.runs(other):  # The source is a bundle, which keeps what was shown of it.
        return dimension.allows
    wide = bool(task.plan.rule.precision and truth.get(drawn[0].name))
    count, full = sorted((dimension.checked_at, main.sizes[dimension.name]))

    def ask(function: str, *inputs: Arrays) -> list[Arrays]:
        left_out = frozenset(route.left_out)
        return oracle.answer([Query(function, each, wide, left_out=left_out) for each in inputs])

    def same(ours: Arrays, theirs: Arrays) -> bool:
        names = [s.name for s in main.outputs if s.dtype != TOKEN and s.name in theirs]
        rows = ((as_rows(ours[name]), as_rows(theirs[name])) for name in names)
        return bool(names) and all(
            Rule(None).logic(*pair, len(main.stages)).passed for pair in rows
        )

    def holds(large: str, small: str, whole: Arrays, known: Arrays | None) -> Allowance | None:
        ends = slice(count), slice(full - count, full)
        first, last = (sizes.rows_of(whole, dimension.inputs, rows) for rows in ends)
        alone, known = ask(small, first, last), known or ask(large, whole)[0]
        among = (sizes.rows_of(known, dimension.outputs, rows) for rows in ends)
        by_row = all(len(a) == 1 for a in (*dimension.inputs.values(), *dimension.outputs.values()))
        if by_row and all(map(same, among, alone)):
            return "splitting"
        pads = dimension.replace(allows="padding")
        padded, trims = sizes.pad(main.replace(sizes={pads.name: full}, dimensions=(pads,)), first)
        return "padding" if same(padding.trim(ask(large, padded)[0], trims), alone[0]) else None

    if not dimension.inputs:
        return None
    try:
        if full == dimension.checked_at:  # The bundle's only size is 1.
            a, b = (case.inputs for case in drawn)
            stacked = {n: _joined(a[n], b[n], axes) for n, axes in dimension.inputs.items()}
            return holds(other, own, a | stacked, None)
        found = {holds(own, other, c.inputs, truth.get(c.name)) for c in (drawn[0], *carried)}
    except (HloflowError, MemoryError):
        raise
    except Exception:  # A model that takes only some sizes may refuse in any way.
        return None
    return found.pop() if len(found) == 1 else None


def _joined(first: Array, second: Array, axes: Sequence[int]) -> Array:
    both = np.concatenate([first, second], axes[0])
    for axis in axes[1:]:
        both = np.concatenate([both, both], axis)
    return both


def with_dimensions(draft: Draft, allowed: Mapping[str, Allowance | None], is_draft: bool) -> Draft:
    """A bundle that is published already may not allow more than was found."""
    manifest = draft.bundle.manifest
    name, main, notes = next(iter(manifest.functions)), manifest.main, list(manifest.notes)
    for each in (each for each in main.dimensions if each.name in allowed):
        if not is_draft and each.allows and allowed[each.name] not in (each.allows, "splitting"):
            raise ValidationError(
                f"the bundle allows {each.allows} along {each.name}, which changes the source's "
                "answer",
                "Give it only inputs of its own sizes, or convert the source again.",
                first_failure="padding",
            )
        if not allowed[each.name]:
            notes.append(
                f"{name} takes only its own sizes of {each.name}, since padding changes its answer."
            )
    found = tuple(d.replace(allows=allowed.get(d.name, d.allows)) for d in main.dimensions)
    functions = manifest.functions | {name: main.replace(dimensions=found)}
    return draft.changed(functions=functions, notes=tuple(notes)) if is_draft else draft
