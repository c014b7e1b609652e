"""Experts that a program takes one by one, taken as one stacked argument instead.

An index then chooses an expert, where separate arguments need a branch. The executable records
which of the program's arguments it takes stacked, so that the runtime can stack them as it loads.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Value, reshaped_type, shape_of
from hloflow.ir.shard import shardings

Members = tuple[int, ...]
"""The positions, among a program's arguments, of those that make one stack."""

_ATTRIBUTES, _KEY = "mhlo.frontend_attributes", "hloflow_stacks"
_RECORD = re.compile(rb"stacks\(([\d,;]+)\)")


def recorded(hlo: bytes) -> tuple[Members, ...]:
    """From a compiled module. It takes these stacks last, and doesn't take their members."""
    found = _RECORD.search(hlo) if _KEY.encode() in hlo else None
    listed = found[1].split(b";") if found else ()
    return tuple(tuple(map(int, members.split(b","))) for members in listed)


def alike(weights: Sequence[Value]) -> bool:
    """Whether the same ops make each expert's weight, from arguments of the same types."""
    if len(set(weights)) == 1:
        return True
    ops = [op for weight in weights if (op := edits.producer(weight))]
    if len({weight.type for weight in weights}) > 1 or 0 < len(ops) < len(weights):
        return False
    if not ops:
        return len(set(weights)) == len(weights) and bool(mlir.static_type(weights[0].type))
    forms = {(op.name, len(op.operands), *(op.attributes[n] for n in op.attributes)) for op in ops}
    plain = len(forms) == 1 and len(ops[0].results) == 1 and not len(ops[0].regions)
    return plain and all(map(alike, zip(*(op.operands for op in ops), strict=True)))


class Stacks:
    """The stacked arguments that are being added to a module."""

    def __init__(self, module: Module) -> None:
        self._module, self._block = module, mlir.main_block(module)
        self._stacks: dict[tuple[Value, ...], Value] = {}

    def of(self, arguments: Sequence[Value]) -> Value:
        if (key := tuple(arguments)) not in self._stacks:
            stacked = reshaped_type(key[0], [len(key), *shape_of(key[0])])
            self._stacks[key] = self._block.add_argument(stacked, ir.Location.unknown())
        return self._stacks[key]

    def chosen(self, weights: Sequence[Value], expert: Value) -> Value:
        """`weights[expert]`, of weights that are `alike`."""
        if len(set(weights)) == 1:
            return weights[0]
        if (op := edits.producer(weights[0])) is None:
            return edits.at(self.of(weights), [expert])
        taken = zip(*(weight.owner.operands for weight in weights), strict=True)
        return edits.remade(op, op.result.type, [self.chosen(each, expert) for each in taken])

    def replace_members(self) -> None:
        """Drop the arguments that are now stacked. Whatever still uses one gets its slice."""
        if not self._stacks:
            return
        main, attributes = mlir.main(self._module), self._module.operation.attributes
        groups = [[ir.BlockArgument(each).arg_number for each in key] for key in self._stacks]
        with ir.InsertionPoint.at_block_begin(self._block):
            for key, stack in self._stacks.items():
                for row, member in enumerate(key):
                    shape = shape_of(member)
                    starts, ends = [row, *(0 for _ in shape)], [row + 1, *shape]
                    own = stablehlo.slice(stack, starts, ends, [1] * len(ends))
                    member.replace_all_uses_with(edits.reshape(own, shape))
        gone = {position for group in groups for position in group}
        notes = edits.argument_attributes(main)
        kept = [each for at, each in enumerate(notes) if at not in gone]
        kept += [shardings.of_stack(notes[group[0]]) for group in groups]
        for position in sorted(gone, reverse=True):
            self._block.erase_argument(position)
        edits.refresh_signature(main, kept)
        listed = ";".join(",".join(map(str, group)) for group in groups)
        earlier = attributes[_ATTRIBUTES] if _ATTRIBUTES in attributes else ()  # noqa: SIM401
        record = {_KEY: ir.StringAttr.get(f"stacks({listed})")}
        attributes[_ATTRIBUTES] = ir.DictAttr.get({a.name: a.attr for a in earlier} | record)
