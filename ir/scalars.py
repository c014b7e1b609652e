"""Evaluating the integers that control a program: counters, bounds and indices."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping

from jaxlib.mlir import ir

from hloflow.ir import constants, edits
from hloflow.ir.mlir import Op, Type, Value

_COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
_DIRECTION = re.compile(r"\b(LT|LE|GT|GE|EQ|NE)\b")
_FUNCTIONS: dict[str, Callable[..., int | None]] = {
    "stablehlo.add": operator.add,
    "stablehlo.subtract": operator.sub,
    "stablehlo.multiply": operator.mul,
    "stablehlo.negate": operator.neg,
    "stablehlo.and": operator.and_,
    "stablehlo.or": operator.or_,
    "stablehlo.maximum": max,
    "stablehlo.minimum": min,
    "stablehlo.divide": lambda a, b: a // b if a >= 0 < b else None,
    "stablehlo.remainder": lambda a, b: a % b if a >= 0 < b else None,
    "stablehlo.clamp": lambda low, value, high: min(max(value, low), high),
    "stablehlo.select": lambda choice, yes, no: yes if choice else no,
    "stablehlo.convert": int,
    "stablehlo.reshape": int,
    "stablehlo.broadcast_in_dim": int,
}
ARITHMETIC = frozenset((*_FUNCTIONS, "stablehlo.compare", constants.CONSTANT))
"""The ops that `Scalars` follows. None has an effect."""

_LONGEST_CHAIN = 100


def is_integer_scalar(value_type: Type) -> bool:
    return (
        isinstance(value_type, ir.RankedTensorType)
        and isinstance(value_type.element_type, ir.IntegerType)
        and not value_type.rank
    )


class Scalars:
    """The values that follow from constants and from some that are given."""

    def __init__(self, given: Mapping[Value, int | None] | None = None) -> None:
        self._known = dict(given or {})

    def value(self, value: Value, depth: int = 0) -> int | None:
        if value not in self._known:
            op = edits.producer(value)
            follow = op is not None and depth < _LONGEST_CHAIN and is_integer_scalar(value.type)
            result = self._result(op, depth) if follow else None
            self._known[value] = None if result is None else _wrapped(result, value.type)
        return self._known[value]

    def _result(self, op: Op, depth: int) -> int | None:
        if op.name == constants.CONSTANT:
            return int(op.attributes["value"][0])
        if op.name not in ARITHMETIC:
            return None
        operands = [self.value(operand, depth + 1) for operand in op.operands]
        if None in operands:
            return None
        if op.name != "stablehlo.compare":
            return _FUNCTIONS[op.name](*operands)
        direction = _DIRECTION.findall(str(op.attributes["comparison_direction"]))[0]
        return int(_COMPARISONS[direction](*operands))


def _wrapped(number: int, value_type: Type) -> int:
    element = value_type.element_type
    if element.width == 1:
        return int(number != 0)
    lowest = 0 if element.is_unsigned else -(1 << element.width - 1)
    return int((number - lowest) % (1 << element.width) + lowest)
