"""Which stage each op belongs to.

Ops on the model's trunk are *anchored*: a cut is a position among them. The rest *float* to where
they are used. Constants and views are copied into each such stage, and anything else that several
stages need (masks, RoPE tables) is computed once, outside the layers, so that layers stay alike.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hloflow.ir import edits, mlir, stacks
from hloflow.ir.graph import SOURCES, TAKE_SHAPES, VIEWS, Graph, OpNode, op_names
from hloflow.ir.mlir import Op
from hloflow.ir.partition import boundaries, layers
from hloflow.spec.sizes import GIB
from hloflow.spec.wiring import Operand

MAX_STAGE_BYTES = GIB
"""By default, what isn't one of the source's layers is cut again if its weights exceed this."""

_HEAVY = op_names("dot dot_general convolution while composite custom_call")


@dataclass(frozen=True)
class LayerEnds:
    """A layer of the source: the values that enter and leave it."""

    name: str
    input: int
    output: int


@dataclass(frozen=True)
class Assignment:
    homes: list[int | None]
    """For each node its stage, or None if it is copied into every stage that uses it."""
    layers: list[list[str]]
    """For each stage, the source's layers that it holds."""


def assign(
    graph: Graph, weights: Mapping[int, Operand], spans: Sequence[LayerEnds], count: int | None
) -> Assignment:
    """Cut into `count` stages, or as many as there is room for; by default one a layer."""
    spans = [span for span in spans if span.output in graph.producer]
    pinned = _pinned(graph)
    for floating in _ways_to_float(graph, weights, spans, pinned):
        trunk = [index for index in range(len(graph.nodes)) if index not in floating]
        widths = _widths(graph, trunk)
        possible = [p for p in range(1, len(trunk)) if widths[p] < math.inf]
        if trunk and len(possible) + 1 >= (count or 1):
            break
    if math.inf in graph.sizes[: graph.arguments]:  # A function with dynamic shapes can't be cut.
        return Assignment([0] * len(graph.nodes), [[]])

    def after(value: int) -> int:
        return bisect.bisect_right(trunk, graph.producer.get(value, -1))

    # Where there are no weights, stages are balanced by the arguments that they read.
    read = _arguments_read(graph, trunk, floating, set(weights or range(graph.arguments)))
    costs = [int(sum(graph.sizes[value] for value in own)) for own in read]
    costs = costs if any(costs) else [1] * len(trunk)
    titles = {after(span.output) - 1: span.name for span in spans}
    if spans:
        marks = {after(value) for span in spans for value in (span.input, span.output)}
        cuts = sorted(marks.intersection(possible))
    else:
        cuts, titles = _found_layers(graph, trunk, read, weights, widths)
    if count is None:
        cuts = _bounded(cuts, possible, costs, widths, titles)
    else:
        candidates = cuts if len(cuts) + 1 >= count else possible
        cuts = boundaries.balanced(candidates, costs, widths, count)

    names: list[list[str]] = [[] for _ in range(len(cuts) + 1)]
    for position, name in sorted(titles.items()):
        names[bisect.bisect_right(cuts, position)].append(name)
    anchored = {index: bisect.bisect_right(cuts, p) for p, index in enumerate(trunk)}
    outside = [stage for stage, held in enumerate(names) if not held] if spans else []
    early = {index for index, node in enumerate(graph.nodes) if edits.HOIST in node.op.attributes}
    homes = _homes(graph, anchored, pinned, early, outside, len(cuts))
    if rows := set() if spans else _rows_of_stages(graph, homes, weights) - early:
        anchored = {index: stage for index, stage in anchored.items() if index not in rows}
        homes = _homes(graph, anchored, pinned, early | rows, outside, len(cuts))
    return Assignment(homes, names)


def _rows_of_stages(
    graph: Graph, homes: Sequence[int | None], weights: Collection[int]
) -> set[int]:
    """The slices by which several stages each take their own row of one value, such as a cache."""
    siblings: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        if node.name == "stablehlo.slice" and stacks.indexed_axes(node.op):
            root = node.reads[0]
            while (maker := graph.maker(root)) and maker.name in VIEWS and maker.reads:
                root = maker.reads[0]
            siblings[node.reads[0]] += [index] * (root not in weights)
    return {
        index
        for own in siblings.values()
        if len({homes[index] for index in own}) > 1
        and len({graph.nodes[index].op.attributes["start_indices"] for index in own}) > 1
        for index in own
    }


def _found_layers(
    graph: Graph,
    trunk: Sequence[int],
    read: Sequence[set[int]],
    weights: Mapping[int, Operand],
    widths: Sequence[float],
) -> tuple[list[int], dict[int, str]]:
    """Cuts at repeats, unless loops or weights show other layers; and their names by position."""
    nodes, fingerprints = [graph.nodes[index] for index in trunk], _fingerprints(graph, trunk)
    heavy = [node.name in _HEAVY for node in nodes]
    trips = [edits.trip_of(node.op) for node in nodes]
    reads = [
        layers.Read(position, weights[value], graph.sizes[value], trips[position])
        for position, own in enumerate(read)
        for value in sorted(own & weights.keys())
    ]
    groups, cuts = (
        layers.groups_of(reads, heavy),
        boundaries.at_repeats(fingerprints, heavy, widths),
    )
    if not 1 < sum(group.is_layer for group in groups) <= boundaries.MAX_REPEAT_STAGES:
        return cuts, {}
    borders = {p for p in range(1, len(trips)) if trips[p] != trips[p - 1]}
    if borders or not layers.are_apart(groups, cuts):
        others = [group for group in groups if not group.is_layer]
        kept = (cut for cut in cuts if any(g.first < cut <= g.last for g in others))
        cuts = sorted({*kept, *layers.between(groups, fingerprints, widths, borders)})
    return cuts, layers.titles(groups)


def _pinned(graph: Graph) -> set[int]:
    """Constant expressions whose values the compiler must see, such as shapes."""
    constant: set[int] = set()
    for index, node in enumerate(graph.nodes):
        fixed = all(graph.producer.get(value) in constant for value in node.reads)
        if fixed and not node.effect and node.name not in _HEAVY:
            constant.add(index)
    pinned: set[int] = set()
    for index in reversed(range(len(graph.nodes))):
        if index in pinned or graph.nodes[index].name in TAKE_SHAPES:
            pinned.update(constant.intersection(graph.parents(graph.nodes[index])))
    return pinned


def _ways_to_float(
    graph: Graph, weights: Collection[int], spans: Sequence[LayerEnds], pinned: set[int]
) -> list[set[int]]:
    """Sets of floating nodes, largest first: a short program needs more of its ops anchored."""
    marked = {value for span in spans for value in (span.input, span.output)}
    sources: list[frozenset[int]] = [frozenset([value]) for value in range(graph.arguments)]
    origin: dict[int, frozenset[int]] = {}
    side: set[int] = set()
    weights_only: set[int] = set()
    placed: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if edits.HOIST in node.op.attributes or edits.SINK in node.op.attributes:
            placed.add(index)
            continue
        if node.effect or not marked.isdisjoint(node.writes):
            continue
        if math.inf in (graph.sizes[value] for value in node.writes):
            continue
        if all(
            value in weights or graph.producer.get(value) in weights_only for value in node.reads
        ):
            weights_only.add(index)
        if node.name not in _HEAVY and side.issuperset(graph.parents(node)):
            reached = (
                sources[v] if v < graph.arguments else origin[graph.producer[v]] for v in node.reads
            )
            origin[index] = frozenset().union(*reached)
            if len(origin[index]) <= 1:
                side.add(index)
    leaves = {index for index, node in enumerate(graph.nodes) if node.name in SOURCES}
    ways = side | weights_only | _beside_layers(graph, spans), side, (leaves | pinned) & side
    # A layer's new state stays in its stage, even one made of token ids alone.
    returned = {graph.producer.get(value) for value in graph.returns}
    kept = {index for span in spans for index in _during(graph, span) if index in returned}
    return [way - kept | placed for way in ways]


def _during(graph: Graph, span: LayerEnds) -> range:
    return range(graph.producer.get(span.input, -1) + 1, graph.producer[span.output])


def _beside_layers(graph: Graph, spans: Sequence[LayerEnds]) -> set[int]:
    """Ops that run during a layer without depending on its input, such as T5's position bias."""
    found = set()
    for span in spans:
        tainted = {span.input}
        for index in _during(graph, span):
            node = graph.nodes[index]
            if node.effect or not tainted.isdisjoint(node.reads):
                tainted.update(node.writes)
            else:
                found.add(index)
    return found


def _widths(graph: Graph, trunk: Sequence[int]) -> list[float]:
    position = {index: p for p, index in enumerate(trunk)}
    last_use = dict.fromkeys(graph.returns, -1)
    for index, node in enumerate(graph.nodes):
        if index in position:
            last_use.update(dict.fromkeys(node.reads, position[index]))
    change, barred = [0.0] * (len(trunk) + 2), [0.0] * (len(trunk) + 2)
    for value, last in last_use.items():
        first, size = position.get(graph.producer.get(value, -1), last), graph.sizes[value]
        if first < last:
            series, amount = (barred, 1.0) if size == math.inf else (change, size)
            series[first + 1] += amount
            series[last + 1] -= amount
    totals = zip(itertools.accumulate(change), itertools.accumulate(barred), strict=True)
    return [math.inf if tuples else width for width, tuples in totals]


def _arguments_read(
    graph: Graph, trunk: Sequence[int], floating: set[int], counted: set[int]
) -> list[set[int]]:
    """The `counted` arguments behind each anchored op."""
    seen: set[int] = set()
    found = []
    for index in trunk:
        reached, pending = set(), [index]
        while pending:
            node = graph.nodes[pending.pop()]
            reached.update(counted.intersection(node.reads))
            fresh = floating.intersection(graph.parents(node)) - seen
            seen |= fresh
            pending += fresh
        found.append(reached)
    return found


def _fingerprints(graph: Graph, trunk: Sequence[int]) -> list[int]:
    """A number for each op, the same for ops that differ only in their operands."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(_shape_of(graph.nodes[index]), len(numbers)) for index in trunk]


def _shape_of(node: OpNode) -> object:
    def describe(op: Op) -> object:
        # Complex constants can't be read through the bindings, and a value is not a shape anyway.
        kept = (name for name in op.attributes if name not in (*edits.MARKS, "value"))
        attributes = tuple((name, op.attributes[name]) for name in kept)
        return op.name, attributes, tuple(value.type for value in (*op.operands, *op.results))

    return describe(node.op), tuple(map(describe, mlir.walk(node.op)))


def _bounded(
    cuts: Sequence[int],
    possible: Sequence[int],
    costs: Sequence[int],
    widths: Sequence[float],
    in_layers: Collection[int],
) -> list[int]:
    found = list(cuts)
    for lo, hi in itertools.pairwise([0, *cuts, len(costs)]):
        parts = min(math.ceil(sum(costs[lo:hi]) / MAX_STAGE_BYTES), sum(map(bool, costs[lo:hi])))
        if parts > 1 and not any(lo <= position < hi for position in in_layers):
            inside = [p - lo for p in possible if lo < p < hi]
            found += [lo + p for p in boundaries.balanced(inside, costs[lo:hi], widths[lo:], parts)]
    return sorted(found)


def _homes(
    graph: Graph,
    anchored: dict[int, int],
    pinned: set[int],
    early: set[int],
    outside: list[int],
    last: int,
) -> list[int | None]:
    earliest: list[int] = []
    for index, node in enumerate(graph.nodes):
        inherited = max((earliest[parent] for parent in graph.parents(node)), default=0)
        earliest.append(anchored.get(index, inherited))

    users: list[set[int]] = [set() for _ in graph.nodes]
    for value in graph.returns:
        if value in graph.producer:
            users[graph.producer[value]].add(last)
    homes: list[int | None] = [None] * len(graph.nodes)
    for index in reversed(range(len(graph.nodes))):
        node, stages = graph.nodes[index], users[index]
        if index in anchored:
            stages = {anchored[index]}
        elif index in early:
            stages = {earliest[index]}
        elif len(stages) > 1 and node.name not in VIEWS and index not in pinned:
            first = min(stages)
            before = [stage for stage in outside if stage <= first]
            stages = {max(earliest[index], *before[-1:], 0)}
        if len(stages) == 1:
            (homes[index],) = stages
        for parent in graph.parents(node):
            users[parent] |= stages
    return homes
