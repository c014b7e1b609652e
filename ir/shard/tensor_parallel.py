"""Which weights to split over devices, from a program's dataflow alone.

A matmul's weight is split by columns where the split can flow on to another matmul, whose weight
is then split by rows: the pair costs one all-reduce. XLA's partitioner does the rest.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from hloflow.ir import edits, mlir
from hloflow.ir.graph import Graph, OpNode
from hloflow.ir.mlir import Module, shape_of
from hloflow.ir.shard import dimensions, shardings
from hloflow.ir.shard.dimensions import DOTS, Product, Stop

_SMALL_SHARE = 1 / 16
"""Beside the program's largest weight, one this small isn't worth a collective of its own."""


@dataclass
class SplitChoice:
    axes: dict[int, int] = field(default_factory=dict)
    """For each argument that is split, along which axis."""
    whole: list[int] = field(default_factory=list)
    """Values that every device must have all of."""
    uneven: list[int] = field(default_factory=list)
    """Matmul weights left whole, since the devices don't divide their heads or their size."""
    inner: dict[int, int] = field(default_factory=dict)
    """The dimension along which each value between a pair of matmuls is split."""


class SplitPlanner:
    """A program, ready to be split for any number of devices."""

    def __init__(self, module: Module, weights: Collection[int]) -> None:
        self.module = module
        self.graph = Graph.of(module)
        self.users: dict[int, list[tuple[OpNode, int]]] = defaultdict(list)
        self.behind: dict[int, frozenset[int]] = {w: frozenset([w]) for w in weights}
        """For each value that no input affects, the weights that it is made from."""
        for node in self.graph.nodes:
            for position, value in enumerate(node.reads):
                self.users[value].append((node, position))
            if all(value in self.behind for value in node.reads):
                made_from = frozenset[int]().union(*(self.behind[v] for v in node.reads))
                self.behind.update(dict.fromkeys(node.writes, made_from))
        self.largest = max((self.graph.sizes[weight] for weight in weights), default=0)

    @functools.cached_property
    def looped(self) -> set[int]:
        """The weights of the products inside a loop or a branch, which no split reaches."""
        nodes = (node for node in self.graph.nodes if node.name in edits.CONTROL_FLOW)
        reads = (v for node in nodes if mlir.find(node.op, *DOTS) for v in node.reads)
        return set[int]().union(*(self.behind.get(value, ()) for value in reads))

    def choose(self, parts: int) -> SplitChoice:
        return _Chooser(self, parts).run()

    def apply(self, choice: SplitChoice, parts: int, cache: Mapping[int, int | None]) -> None:
        """`cache` has the results that stay split as they are made, and the argument of each."""
        results, axes, held = {}, dict(choice.axes), list(choice.whole)
        for result, argument in cache.items():
            if (axis := choice.inner.get(self.graph.returns[result])) is not None:
                results[result] = axis
                axes.update({} if argument is None else {argument: axis})
            else:  # Or the partitioner would split it as the queries are, only to gather it.
                held += self._since_matmul(self.graph.returns[result])
        whole = [self.graph.values[value] for value in dict.fromkeys(held)]
        shardings.annotate(self.module, parts, axes, whole, results)

    def _since_matmul(self, value: int) -> list[int]:
        """A value, and those on the way to it from the last matmuls."""
        found = [value]
        for each in found:  # The list grows as they are found.
            if (node := self.graph.maker(each)) and node.name not in DOTS:
                found += sorted(set(node.reads).difference(self.behind, found))
        return found


class _Chooser:
    def __init__(self, flow: SplitPlanner, parts: int) -> None:
        self._flow, self._graph, self._parts = flow, flow.graph, parts
        self._choice = SplitChoice()
        self._split = self._choice.inner
        """The dimension along which each value is split so far."""
        self._inside: dict[int, Stop] = {}
        """Values between a pair of matmuls whose split was stopped, and why."""
        self._fused: dict[int, int] = {}
        """Gathered results of fused projections, and the dimension that is yet to be cut up."""

    def run(self) -> SplitChoice:
        for node in self._graph.nodes:
            sides = [s for s, value in enumerate(node.reads[:2]) if self._flow.behind.get(value)]
            # A product that sums over nothing is only a scaling, as MaxText writes its norms.
            if node.name in DOTS and len(sides) == 1 and Product.of(node.op).contracted[0]:
                self._matmul(node, sides[0])
            elif sides[:1] == [0] and dimensions.looks_up_rows(node.op):
                if self._split_weight(node.reads[0], 0):
                    self._choice.whole.append(node.writes[0])
            elif stops := [self._inside[value] for value in node.reads if value in self._inside]:
                self._inside.update(dict.fromkeys(node.writes, stops[0]))
                self._keep_gathered(node)
        return self._choice

    def _keep_gathered(self, node: OpNode) -> None:
        """Or the partitioner splits a fused result again, and shuffles the parts to slice it."""
        for position, value in enumerate(node.reads):
            if value in self._fused:
                onward = dimensions.follow(node.op, position, self._fused[value], self._parts)
                if node.name == "stablehlo.concatenate":
                    onward = self._fused[value]
                if isinstance(onward, int):
                    self._fused.update(dict.fromkeys(node.writes, onward))
                self._choice.whole += node.writes

    def _matmul(self, node: OpNode, side: int) -> None:
        product, weight, other = Product.of(node.op), node.reads[side], node.reads[1 - side]
        rows = dict(zip(product.contracted[1 - side], product.contracted[side], strict=True))
        if other in self._split and self._split[other] in rows:
            if self._split_weight(weight, rows[self._split[other]]):
                self._choice.whole.append(node.writes[0])
            return
        if other in self._inside and self._by_rows(node, side, rows):
            return

        stops: dict[Stop, int] = {}
        for column in product.free[side]:
            start = product.result_dimension(side, column)
            if isinstance(start, Stop) or not self._origins(weight, column):
                continue
            reached = self._trace(node.writes[0], start)
            if isinstance(reached, Stop):
                stops.setdefault(reached, column)
            elif self._split_weight(weight, column):
                self._split.update(reached)
                return
        self._stopped(node, side, rows, stops)

    def _stopped(
        self, node: OpNode, side: int, rows: dict[int, int], stops: dict[Stop, int]
    ) -> None:
        """No column split flows on from this matmul."""
        weight, result = node.reads[side], node.writes[0]
        held = self._flow.behind[weight]
        largest = max(held, key=self._graph.sizes.__getitem__)
        small = self._graph.sizes[largest] <= _SMALL_SHARE * self._flow.largest
        if small and Stop.UNEVEN not in stops:
            return
        if Stop.CUT in stops and self._split_weight(weight, stops[Stop.CUT]):
            self._choice.whole.append(result)
            self._inside[result] = Stop.CUT
            column = Product.of(node.op).result_dimension(side, stops[Stop.CUT])
            self._fused[result] = column if isinstance(column, int) else 0
        elif Stop.MIXED not in stops or not self._by_rows(node, side, rows):
            self._choice.uneven.append(largest)
            self._inside[result] = Stop.UNEVEN

    def _by_rows(self, node: OpNode, side: int, rows: dict[int, int]) -> bool:
        """Split along the contracted dimension, of which each device takes its own part."""
        other = node.reads[1 - side]
        if not any(self._split_weight(node.reads[side], row) for row in rows.values()):
            return False
        self._choice.whole.append(node.writes[0])
        if self._inside.get(other) is not Stop.CUT:
            # Or the partitioner would push the split back into heads that it doesn't divide.
            self._choice.whole.append(other)
        return True

    def _trace(self, start: int, dimension: int) -> dict[int, int] | Stop:
        """The values that a split reaches before matmuls sum over it."""
        reached, pending = {start: dimension}, [start]
        while pending:
            value = pending.pop()
            for node, position in self._flow.users[value]:
                onward = dimensions.follow(node.op, position, reached[value], self._parts)
                if onward is Stop.SUMMED:
                    if not self._flow.behind.get(node.reads[1 - position]):
                        return Stop.MIXED
                elif isinstance(onward, Stop):
                    return onward
                else:
                    for made in node.writes:
                        if made not in reached:
                            pending.append(made)
                        if reached.setdefault(made, self._split.get(made, onward)) != onward:
                            return Stop.MIXED
        return reached

    def _origins(self, value: int, dimension: int) -> dict[int, int]:
        """The arguments, and their axes, that become this dimension of a weight."""
        found, pending, seen = {}, [(value, dimension)], set()
        while pending:
            value, dimension = pending.pop()
            size = shape_of(self._graph.values[value])[dimension]
            if (value, dimension) in seen or size == 1 or size % self._parts:
                continue
            seen.add((value, dimension))
            if not (node := self._graph.maker(value)):
                found[value] = dimension
                continue
            for position, operand in enumerate(node.reads):
                pending += [
                    (operand, axis)
                    for axis, size in enumerate(shape_of(self._graph.values[operand]))
                    if size > 1
                    and dimensions.follow(node.op, position, axis, self._parts) == dimension
                ]
        return found

    def _split_weight(self, value: int, dimension: int) -> bool:
        """A weight that is used twice keeps its first split."""
        origins, axes = self._origins(value, dimension), self._choice.axes
        if not origins or any(axes.get(weight, axis) != axis for weight, axis in origins.items()):
            return False
        axes.update(origins)
        return True
