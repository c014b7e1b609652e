"""Finds a mixture of experts in a program that computes every expert for every token.

Such a program holds tensors of experts x tokens x features, and in the end selects the rows whose
token chose their expert. No other row of a product can affect its results.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.codes import Decoded
from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Op, Value, element_of, shape_of
from hloflow.ir.rewrite.expert_stacks import is_for_each, stacks_behind
from hloflow.ir.shard.dimensions import Product

_BY_ROW = op_names(
    "abs add clamp compare convert divide exponential exponential_minus_one log log_plus_one "
    "logistic maximum minimum multiply negate power reshape rsqrt select slice sqrt subtract tanh"
)
_ERF = {f"{dialect}.{name}" for dialect in ("chlo", "mhlo") for name in ("erf", "erfc")}


@dataclass(frozen=True)
class Routing:
    select: Op
    """Keeps the chosen rows."""
    mask: Value
    """For each expert and token, whether the token chose it."""
    choices: Value
    """The numbers of the experts, for one token after another."""
    experts: int
    tokens: int
    each: int
    """How many experts a token chooses."""


@dataclass(frozen=True)
class ExpertProduct:
    """A product for all experts, of which only the chosen rows matter."""

    op: Op
    """A batched product with stacked weights, or what stacks the `rows`."""
    taken: Value
    """Tokens x features if the experts share it, and otherwise experts x tokens x features."""
    rows: tuple[Value, ...] = ()
    """Each expert's own result, where each has its own weights."""

    @property
    def is_plain_stack(self) -> bool:
        """If so, one batched product reads its weights in place. Packed ones would be decoded."""
        return not self.rows and stored(self.op.operands[1]) is not None


def routings(block: Any) -> Iterator[Routing]:
    """Each `where(any(choices == iota), outputs, ...)`."""
    for op in mlir.operations(block):
        if op.name != "stablehlo.select" or len(shape := shape_of(op.result)) != 3:
            continue
        mask, axes = _spread(op.operands[0])
        if not (some := edits.made_by(mask, "reduce")) or shape_of(mask) != shape[:2]:
            continue
        if axes != _long_axes(mask) or not _is_any(some):
            continue
        equal = edits.made_by(some.operands[0], "compare")
        if not equal or "EQ" not in str(equal.attributes["comparison_direction"]):
            continue
        (choices, choice_axes), (ids, id_axes) = map(_spread, equal.operands)
        counted = edits.made_by(ids, "iota") and len(shape_of(ids)) == 1 and id_axes == [0]
        whole = choice_axes == _long_axes(equal.result)[1:]
        if counted and whole and element_of(ids) in ("i32", "i64"):
            yield Routing(op, mask, choices, *shape_of(equal.result))


def summing(routing: Routing) -> Op | None:
    """The sum over the experts, if nothing else reads the rows, and those not chosen are zeros."""
    other, value = _spread(routing.select.operands[2])[0], routing.select.result
    while op := edits.made_by(other, "convert") or edits.made_by(other, "reshape"):
        other = _spread(op.operands[0])[0]
    zero = edits.made_by(other, "constant")
    if not zero or not re.match(r"dense<0(\.0+e\+00)?>", str(zero.attributes["value"])):
        return None
    users = edits.users(value)
    if len(users) == 1 and users[0][0].name == "stablehlo.convert":
        users = edits.users(users[0][0].result)
    if len(users) != 1 or (total := users[0][0]).name != "stablehlo.reduce":
        return None
    adds = [op.name for op in mlir.walk(total)] == ["stablehlo.add", "stablehlo.return"]
    return total if adds and list(total.attributes["dimensions"]) == [0] else None


def _is_any(reduce: Op) -> bool:
    start = edits.made_by(reduce.operands[1], "constant")
    names = [op.name for op in mlir.walk(reduce)]
    return (
        names == ["stablehlo.or", "stablehlo.return"]
        and list(reduce.attributes["dimensions"]) == [2]
        and start is not None
        and "false" in str(start.attributes["value"])
    )


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(value)) if size != 1]


def _spread(value: Value) -> tuple[Value, list[int]]:
    """What `value` is a broadcast of, and the axes of `value` along which that lies."""
    axes = _long_axes(value)
    while op := edits.made_by(value, "broadcast_in_dim") or edits.made_by(value, "reshape"):
        inner = op.operands[0]
        if op.name == "stablehlo.broadcast_in_dim":
            outer = dict(zip(_long_axes(value), axes, strict=True))
            places = list(op.attributes["broadcast_dimensions"])
            axes = [outer[places[axis]] for axis in _long_axes(inner)]
        elif [n for n in shape_of(inner) if n != 1] != [n for n in shape_of(value) if n != 1]:
            break
        value = inner
    return value, axes


def projections(routing: Routing) -> list[ExpertProduct]:
    """Last first. One that anything else reads in full isn't among them."""
    lead, found = [routing.experts, routing.tokens], []
    partial = {(routing.select, 1)}  # The uses that need only the chosen rows.
    for op in reversed(mlir.operations(routing.select.block)):
        if len(op.results) != 1 or shape_of(op.result)[:2] != lead:
            continue
        if not edits.is_used(op.result) or not partial.issuperset(edits.users(op.result)):
            continue
        if keeps_rows(op):
            partial |= {(op, n) for n, each in enumerate(op.operands) if shape_of(each)[:2] == lead}
        elif _is_by_stack(op):
            found.append(ExpertProduct(op, op.operands[0]))
            partial.add((op, 0))
        elif apart := _apart(op):
            found.append(apart[0])
            partial |= {(cut, 0) for cut in apart[1]}
    return found


def chosen_shares(program: bytes) -> dict[int, float]:
    """For each argument that is a stack of experts, the share of them that a token chooses."""
    with mlir.parsed(program) as module:
        shares, block = {}, mlir.main_block(module)
        for routing in routings(block):
            weights = (each.op.operands[1] for each in projections(routing) if not each.rows)
            for stack in (own for weight in weights for own in stacks_behind(weight)):
                argument = op.operands[0] if (op := edits.producer(stack)) else stack
                shares[ir.BlockArgument(argument).arg_number] = routing.each / routing.experts
        return shares


def keeps_rows(op: Op) -> bool:
    composed = mlir.attribute(op, "name") if op.name == "stablehlo.composite" else None
    beside = op.name == "stablehlo.concatenate" and mlir.attribute(op, "dimension") == 2
    return op.name in _BY_ROW or beside or (composed or mlir.call_target(op) or op.name) in _ERF


def stored(weight: Value) -> Value | None:
    """The argument that a weight is, perhaps in another type, or as the bits of a bf16 one."""
    if cast := edits.made_by(weight, "convert"):
        weight = cast.operands[0]
    bits = edits.made_by(weight, "bitcast_convert")
    if bits and (element_of(bits.operands[0]), element_of(weight)) == ("ui16", "bf16"):
        weight = bits.operands[0]
    return weight if _is_argument(weight) else None


def _is_argument(value: Value) -> bool:
    """It may be reshaped, as experts are that lie one below another in a matrix."""
    op = edits.producer(value)
    return op is None or (op.name == "stablehlo.reshape" and not edits.producer(op.operands[0]))


def _is_by_stack(op: Op) -> bool:
    """Each expert's tokens times its own weight, which is one row of some arguments."""
    plain = is_for_each(op) and "algorithm" not in op.attributes
    in_f32 = plain and element_of(op.result) == "f32"
    return in_f32 and all(map(_is_argument, stacks_behind(op.operands[1])))


def _is_linear(op: Op) -> bool:
    """Tokens times a stored weight."""
    if op.name != "stablehlo.dot_general" or "algorithm" in op.attributes:
        return False
    if any(len(shape_of(operand)) != 2 for operand in op.operands):
        return False
    product = Product.of(op)
    plain = not product.batch[0] and product.contracted[0] == [1]
    with ir.InsertionPoint(op):
        packed = Decoded.behind(op.operands[1])
    if plain and packed:
        return packed.order[product.contracted[1][0]] == 1
    return plain and stored(op.operands[1]) is not None


def _apart(op: Op) -> tuple[ExpertProduct, set[Op]] | None:
    """A stack of one product for each expert, and the slices that give each its own tokens."""
    if op.name != "stablehlo.concatenate" or len(shape := shape_of(op.result)) != 3:
        return None
    rows, taken, cuts = [], set(), set()
    for expert, part in enumerate(_joined(op.result)):
        lift = edits.made_by(part, "broadcast_in_dim") or edits.made_by(part, "reshape")
        if not lift or _spread(part)[1] != _long_axes(part) or shape_of(part)[0] != 1:
            return None
        if shape_of(row := lift.operands[0]) != shape[1:] or not (products := _products(row)):
            return None
        for tokens in (product.operands[0] for product in products):
            cut = _cut_of(tokens, expert, shape[0])
            if cut and {user for user, _ in edits.users(tokens)} <= set(products):
                cuts.add(cut)
            taken.add(cut.operands[0] if cut else tokens)
        rows.append(row)
    return (ExpertProduct(op, taken.pop(), tuple(rows)), cuts) if len(taken) == 1 else None


def _joined(value: Value) -> list[Value]:
    op = edits.made_by(value, "concatenate")
    if op is None or mlir.attribute(op, "dimension") != 0:
        return [value]
    return [part for operand in op.operands for part in _joined(operand)]


def _products(row: Value) -> list[Op]:
    """The products that `row` is, converted or side by side, if that is all it is."""
    if (op := edits.producer(row)) is None or len(edits.users(row)) > 1:
        return []
    beside = op.name == "stablehlo.concatenate" and mlir.attribute(op, "dimension") == 1
    if beside or op.name == "stablehlo.convert":
        parts = [_products(operand) for operand in op.operands]
        return [product for part in parts for product in part] if all(parts) else []
    return [op] if _is_linear(op) else []


def _cut_of(tokens: Value, expert: int, experts: int) -> Op | None:
    """The slice, if `tokens` is `x[expert]`."""
    flat = edits.made_by(tokens, "reshape")
    cut = flat and edits.made_by(flat.operands[0], "slice")
    if not cut or shape_of(cut.operands[0]) != [experts, *shape_of(tokens)]:
        return None
    whole = shape_of(cut.result) == [1, *shape_of(tokens)]
    return cut if whole and list(cut.attributes["start_indices"]) == [expert, 0, 0] else None
