"""Counting the ops of bytecode, and how deep they nest, before the stock parser builds them."""

from __future__ import annotations

from hloflow.ir import limits
from hloflow.ir.scan.cursor import Cursor

_ATTRIBUTES, _RESULTS, _OPERANDS, _SUCCESSORS, _REGIONS, _USE_ORDERS, _PROPERTIES = (
    1 << bit for bit in range(7)
)
# The bytecode versions that brought each feature.
_REGIONS_IN_SECTIONS, _USE_LIST_ORDERS, _OPTIONAL_LOCATIONS = 2, 3, 4


def check_ops(cursor: Cursor, version: int, name: str) -> None:
    """Walk the IR section, and refuse it if it passes a limit."""
    _Walk(cursor, version, name).block(0)


class _Walk:
    def __init__(self, cursor: Cursor, version: int, name: str) -> None:
        self._cursor = cursor
        self._version = version
        self._name = name
        self._ops = 0

    def block(self, depth: int) -> None:
        cursor = self._cursor
        ops, has_arguments = divmod(cursor.varint(), 2)
        self._ops += ops
        if self._ops > limits.MAX_OPS and ops <= cursor.left:
            raise limits.too_many_ops(self._name)
        if has_arguments:
            arguments = cursor.count()
            for _ in range(arguments):
                if cursor.varint() & 1 or self._version < _OPTIONAL_LOCATIONS:
                    cursor.varint()
            if self._version >= _USE_LIST_ORDERS and cursor.byte():
                self._use_orders(arguments)
        for _ in range(ops):
            self._op(depth)

    def _skip(self, count: int) -> int:
        for _ in range(count):
            self._cursor.varint()
        return count

    def _use_orders(self, values: int) -> None:
        for _ in range(self._cursor.count() if values > 1 else 1):
            self._skip(values > 1)
            self._skip(self._cursor.varint() >> 1)

    def _op(self, depth: int) -> None:
        cursor = self._cursor
        cursor.varint()
        parts = cursor.byte()
        self._skip(1 + bool(parts & _ATTRIBUTES) + bool(parts & _PROPERTIES))
        results = self._skip(cursor.count()) if parts & _RESULTS else 0
        for part in (_OPERANDS, _SUCCESSORS):
            if parts & part:
                self._skip(cursor.count())
        if parts & _USE_ORDERS:
            self._use_orders(results)
        if not parts & _REGIONS:
            return
        if depth > limits.MAX_NESTING + 1:
            where = f"{self._name}, byte {cursor.offset}"
            raise limits.too_deep(where, "regions", limits.MAX_NESTING)
        regions, isolated = divmod(cursor.varint(), 2)
        if regions and isolated and self._version >= _REGIONS_IN_SECTIONS:
            cursor.section_header()
        for _ in range(regions):
            if blocks := cursor.count():
                cursor.varint()
                for _ in range(blocks):
                    self.block(depth + 1)
