"""A step for one token, run over many. Only what the state needs is in a loop.

The rest, such as the products with weights before and after a recurrence, is done for all the
tokens at once. So a program's size doesn't depend on their number, and a weight is read once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import torch
from jax import lax

from hloflow.tasks.sources.read.torch.lowering.decompose import Graph, Node, op_name
from hloflow.tasks.sources.read.torch.lowering.graph import evaluate
from hloflow.tasks.sources.read.torch.lowering.table import INDEX, Value

Values = dict[Node, Value]

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm"}
_COPIES = {"clone": 0, "alias": 0, "detach": 0, "_to_copy": 0, "copy": 1}


@dataclass(frozen=True)
class Step:
    graph: Graph
    outputs: Sequence[Node]
    updates: Mapping[Node, Node]
    """For each placeholder that is state, its next value."""


def over_tokens(
    step: Step, fixed: Values, tokens: Values, state: Values, live: Value
) -> tuple[list[Value], Values]:
    """The outputs for every token, and the last state. `tokens` have time as a new first axis.

    `live` is batch x time. It is true up to some token of each row, and later ones change nothing.
    """
    _as_products(step.graph)
    updates = {before: _uncopied(after) for before, after in step.updates.items()}
    varying, every, last = _after([*tokens, *state]), dict(tokens), Values()

    def computed(nodes: Sequence[Node], known: Values) -> list[Value]:
        return evaluate(step.graph, nodes, fixed.__getitem__, known=known)

    def for_all(nodes: Sequence[Node]) -> Values:
        """What is made on the way is kept, so that nothing is computed twice."""
        new = [n for n in step.graph.nodes if n in varying & _before(nodes, every) - every.keys()]
        keys = list(every)
        each = jax.vmap(lambda *given: computed(new, dict(zip(keys, given, strict=True))))
        every.update(zip(new, each(*every.values()), strict=True))
        return {node: every[node] for node in nodes}

    for group in _in_order(updates):
        own = {before: updates[before] for before in group}
        if len(group) == 1 and (shift := _shift(group[0], own[group[0]])):
            [new] = for_all([shift]).values()
            every[group[0]], last[group[0]] = _histories(state[group[0]], new, live)
            continue
        body = _body(own, varying, _after(set(updates) - {*group, *last}), every.keys())
        reads = {each for node in body for each in node.all_input_nodes} | set(own.values())
        taken = for_all([n for n in step.graph.nodes if n in reads & varying - body])
        outside = [n for n in step.graph.nodes if n in reads - varying]
        known = dict(zip(outside, computed(outside, {}), strict=True))
        wanted = _before([*step.outputs, *updates.values()], body)
        given = [n for n in step.graph.nodes if n in body & wanted and _leaves(n, body, step)]
        made, final = _loop(step.graph, own, given, known, taken, state, live)
        every.update(zip(given, made, strict=True))
        last.update(final)
    return list(map(for_all(step.outputs).__getitem__, step.outputs)), last


def _as_products(graph: Graph) -> None:
    """`(state * vector).sum(axis)` becomes a product, which a CPU does 20 times as fast."""
    for total in graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList):
        terms, axes = total.args[0], total.args[1] if total.args[1:] else None
        if _kind(terms) != "mul" or len(terms.users) > 1 or len(axes or ()) != 1:
            continue
        factors = terms.all_input_nodes
        exact = all(each.meta["val"].dtype == torch.float32 for each in (total, *factors))
        if axes and exact and len(factors) == 2 and 1 < min(map(_size, factors)) < _size(terms):
            total.target, total.args = torch.ops.aten.linalg_vecdot.default, tuple(factors)
            total.kwargs = {"dim": axes[0]}
            graph.erase_node(terms)


def _leaves(node: Node, body: Collection[Node], step: Step) -> bool:
    """Whether anything but the loop and the next token reads it."""
    copies = {n for n in _before(step.updates.values(), body) if _uncopied(n) is node}
    read = (user for user in node.users if user.op != "output" and user not in copies)
    return node in step.outputs or any(user not in body for user in read)


def _loop(
    graph: Graph,
    updates: Mapping[Node, Node],
    results: Sequence[Node],
    fixed: Values,
    tokens: Values,
    state: Values,
    live: Value,
) -> tuple[list[Value], Values]:
    def one(carried: list[Value], given: tuple[Value, list[Value]]) -> tuple[list[Value], Value]:
        known = fixed | dict(zip((*updates, *tokens), (*carried, *given[1]), strict=True))
        new = evaluate(graph, list(updates.values()), known.__getitem__, known=known)
        kept = [
            lax.select(lax.broadcast_in_dim(given[0], old.shape, [0]), each, old)
            for old, each in zip(carried, new, strict=True)
        ]
        # The results read the state that is kept, so that only one copy of it is made.
        known |= dict(zip(updates.values(), kept, strict=True))
        return kept, evaluate(graph, results, known.__getitem__, known=known)

    start, each = [state[before] for before in updates], (live.T, list(tokens.values()))
    if live.shape[1] > 1:
        final, made = lax.scan(one, start, each)
    else:
        final, made = one(start, jax.tree.map(lambda value: value[0], each))
        made = jax.tree.map(lambda value: value[None], made)
    return made, dict(zip(updates, final, strict=True))


def _shift(before: Node, after: Node) -> Node | None:
    """For a history whose last axis drops its oldest entry for a new one, that entry."""
    example = before.meta["val"]
    if (
        _kind(after) != "slice"
        or len(after.args) != 4
        or after.args[1] % example.ndim != example.ndim - 1
    ):
        return None
    joined, size = _uncopied(after.args[0]), example.shape[-1]
    if _kind(joined) != "cat" or joined.meta["val"].shape != (*example.shape[:-1], size + 1):
        return None
    old, new, *more = map(_uncopied, joined.args[0])
    alike = new.meta["val"].dtype == example.dtype and after.args[2] in (1, -size)
    return new if old is before and alike and not more and new not in _after([before]) else None


def _histories(start: Value, new: Value, live: Value) -> tuple[Value, Value]:
    """The history before each token, and after the last that is live. It needs no loop."""
    size, count = start.shape[-1], len(new)
    whole = lax.concatenate([jnp.moveaxis(start, -1, 0), new[..., 0]], 0)
    each = jnp.stack([lax.slice_in_dim(whole, at, at + count) for at in range(size)], -1)
    rows = [
        lax.dynamic_slice_in_dim(whole[:, row : row + 1], taken, size, allow_negative_indices=False)
        for row, taken in enumerate(live.sum(1, dtype=INDEX))
    ]
    return each, jnp.moveaxis(lax.concatenate(rows, 1), 0, -1)


def _in_order(updates: Mapping[Node, Node]) -> list[list[Node]]:
    """The states, each after those that it needs. Those that need each other go together."""
    needs = {
        before: {before} | _before([after]) & updates.keys() for before, after in updates.items()
    }
    for middle in updates:
        for before in updates:
            needs[before] |= needs[middle] if middle in needs[before] else set()
    ranked = sorted(updates, key=lambda before: len(needs[before]))
    groups = (tuple(n for n in updates if needs[n] == needs[before]) for before in ranked)
    return [list(group) for group in dict.fromkeys(groups)]


def _body(
    updates: Mapping[Node, Node], varying: set[Node], later: set[Node], done: Collection[Node]
) -> set[Node]:
    """What leads from a state to its next value, and what is too large to hold for every token."""
    size, following = min(_size(before) for before in updates), _after(updates)
    body = following & _before(updates.values()) | updates.keys()

    def may_join(node: Node) -> bool:
        weighted = _kind(node) in _PRODUCTS and not varying.issuperset(node.all_input_nodes)
        free = node.op == "call_function" and node not in later and node not in done
        return free and node in varying and not weighted

    pending = [*body, *(each for each in updates.values() if may_join(each))]
    while pending:
        body.add(node := pending.pop())
        near = [each for each in node.all_input_nodes if _size(each) >= size]
        near += list(node.users) if _size(node) >= size and node in following else []
        pending += [each for each in near if each not in body and may_join(each)]
    return body | following & _before(body)


def _size(node: Node) -> int:
    example = node.meta.get("val")
    return int(example.numel()) if torch.is_tensor(example) else 0


def _kind(node: Node) -> str:
    return op_name(node.target).partition(".")[0]


def _uncopied(node: Node) -> Node:
    while node.op == "call_function" and _kind(node) in _COPIES:
        source, own = node.args[_COPIES[_kind(node)]], node.meta["val"]
        if (source.meta["val"].dtype, source.meta["val"].shape) != (own.dtype, own.shape):
            break
        node = source
    return node


def _reach(nodes: Iterable[Node], edge: str, ends: Collection[Node] = ()) -> set[Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in ends else getattr(node, edge)
    return found


def _before(nodes: Iterable[Node], ends: Collection[Node] = ()) -> set[Node]:
    """These, and all that they are made from, going no further back than `ends`."""
    return _reach(nodes, "all_input_nodes", ends)


def _after(nodes: Iterable[Node]) -> set[Node]:
    return _reach(nodes, "users")
