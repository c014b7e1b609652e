"""Layers that are one program, so that only a few of them need be traced for each size.

A language model has a function for each size of chunk and cache, and tracing takes a tenth of a
second a layer. Which layers are alike is read from a function that was traced and cut whole.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from hloflow.spec.wiring import Layer, Stage, StagedFunction
from hloflow.tasks.base.model import Function, Repeat

_TRACED_OF_A_KIND = 2
"""With two, what they share, such as a mask, is still made once and outside the layers."""


def staged(function: Function, count: int | None = None) -> tuple[StagedFunction, dict[str, bytes]]:
    """Its stages, repeats among them, and their programs. This loads MLIR."""
    from hloflow.ir.partition import cut

    made = {name for repeat in function.repeats for name in repeat.names.values()}
    held, programs = cut.cut(
        function.module,
        arguments=function.arguments,
        inputs=function.inputs,
        outputs=[spec for spec in function.outputs if spec.name not in made],
        probes=function.probes,
        layers=function.layers,
        count=count,
    )
    results = held.values
    return held.replace(
        stages=_with_repeats(held.stages, function.repeats),
        outputs=function.outputs,
        results=tuple(results.get(spec.name, spec.name) for spec in function.outputs),
    ), programs


def find_repeats(function: StagedFunction, layers: Sequence[Layer]) -> tuple[Repeat, ...]:
    """The layers that take nothing from another but the output of the one just before."""
    ends = {layer.name: layer.output for layer in layers}
    uses = Counter(name for stage in function.stages for name in stage.takes)
    kinds: dict[object, list[Stage]] = defaultdict(list)
    repeats = []
    for before, stage in zip((None, *function.stages), function.stages, strict=False):
        made = stage.makes
        if ends.get(stage.name) not in made or any(n.startswith("%") for n in made):
            continue
        values = [name for name in stage.takes if not _is_hidden(name)]
        shared = *values, *(a.name for a in stage.arguments if a.kind == "input")
        alike = kinds[stage.program, shared]
        hidden = list(filter(_is_hidden, stage.takes))
        follows = before and hidden == [ends.get(before.name)] and uses[hidden[0]] == 1
        alone = not any(uses[name] for name in made if name != ends[stage.name])
        if before and follows and alone and len(alike) >= _TRACED_OF_A_KIND:
            pairs = zip(_own_names(alike[0]), _own_names(stage), strict=True)
            repeats.append(Repeat(stage.name, before.name, alike[0].name, dict(pairs)))
        elif alone and len(hidden) == 1:
            alike.append(stage)
    return tuple(repeats)


def _is_hidden(value: str) -> bool:
    return value.endswith((":in", ":out"))


def _own_names(stage: Stage) -> list[str]:
    return [*(a.name for a in stage.weights.values()), *stage.makes]


def _with_repeats(stages: Sequence[Stage], repeats: Sequence[Repeat]) -> tuple[Stage, ...]:
    named, following = {s.name: s for s in stages}, {each.after: each for each in repeats}
    whole, passed_on = list[Stage](), dict[str, str]()
    for stage in stages:
        whole.append(_renamed(stage, passed_on))
        while repeat := following.get(whole[-1].name):
            like = named[repeat.like]
            hidden = filter(_is_hidden, like.takes)
            names = {**repeat.names, **dict.fromkeys(hidden, f"{repeat.after}:out")}
            made = (s.replace(name=repeat.names.get(s.name, s.name)) for s in like.outputs)
            whole.append(_renamed(like, names).replace(name=repeat.layer, outputs=tuple(made)))
            passed_on[f"{stage.name}:out"] = f"{repeat.layer}:out"
    assert len(whole) == len(stages) + len(repeats), "a repeat's layer isn't a stage of its own"
    return tuple(whole)


def _renamed(stage: Stage, names: dict[str, str]) -> Stage:
    taken = (a.replace(name=names[a.name]) if a.name in names else a for a in stage.arguments)
    return stage.replace(arguments=tuple(taken))
