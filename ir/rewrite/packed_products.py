"""Packed weights, decoded no more than a product or a lookup needs at once.

XLA would decode a whole weight into memory on every call. This is done as a program is compiled, so
the portable one keeps the plain products that other compilers look for.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.codes import Codes, Decoded, as_f32, is_decoding
from hloflow.ir.mlir import Module, Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.rewrite import few_tokens, one_token
from hloflow.ir.shard.dimensions import Product, looks_up_rows

WORTHWHILE_ELEMENTS = 1 << 16

_BLOCK_ELEMENTS, _FEWEST_ROWS = 1 << 20, 256
"""On a CPU, a block is still in the cache when it is multiplied."""

_TOKEN_BLOCK_ELEMENTS, _FEW_TOKENS = 1 << 19, 8
"""A large weight's blocks are twice that, which XLA shares among the cores with less waste."""

_PIECES = range(16, 65)
"""The groups in a row for which one token is multiplied in lanes. More take long to compile."""

_FUSED_TOKENS = 4
"""On a GPU, reading 8-bit codes so many times moves less than decoding them into memory does."""


def speed_up(module: Module, platform: str) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    ops = list(mlir.walk(main)) if main else []
    for op in ops if any(map(is_decoding, ops)) else ():
        lookup = looks_up_rows(op)
        if lookup or (op.name == "stablehlo.dot_general" and "algorithm" not in op.attributes):
            with ir.InsertionPoint(op), op.location:
                made = _looked_up(op) if lookup else _multiplied(op, platform)
            if made is not None:  # XLA drops what is then unused.
                op.result.replace_all_uses_with(made)


def _looked_up(op: Op) -> Value | None:
    found, shape = Decoded.behind(op.operands[0]), shape_of(op.result)
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    by_ids = (numbers.offset_dims, numbers.start_index_map) == ([len(shape) - 1], [0])
    if not found or found.order != [0, 1] or not by_ids or numbers.collapsed_slice_dims != [0]:
        return None
    rows = found.codes.taking(
        lambda part: stablehlo.gather(part, op.operands[1], numbers, [1, shape_of(part)[1]])
    )
    return stablehlo.convert(op.result.type, rows.decoded())


def _multiplied(op: Op, platform: str) -> Value | None:
    """Tokens times a matrix along its rows, or each of a batch of tokens times its own."""
    (tokens, weight), dimensions = op.operands, Product.of(op)
    found, shape = Decoded.behind(weight), shape_of(tokens)
    if not found or not mlir.static_type(tokens.type) or 0 in shape:
        return None
    *outer, height, width = found.codes.shape if len(found.order) > 1 else (0, 0)
    batch = [list(each) for each in dimensions.batch]
    summed = list(dimensions.contracted[0]), [found.order[a] for a in dimensions.contracted[1]]
    if summed != ([len(shape) - 1], [len(outer) + 1]) or height * width < WORTHWHILE_ELEMENTS:
        return None
    count = math.prod(shape[len(outer) : -1])
    fused = platform == "cuda" and count <= _FUSED_TOKENS
    if not outer and not batch[0] and (platform == "cpu" or fused):
        made = product(edits.reshape(tokens, [count, width]), found.codes, platform)
    elif len(outer) == 1 and batch == [[0], [0]] and not found.order[0] and platform == "cpu":
        made = _for_each(edits.reshape(tokens, [*outer, count, width]), found.codes)
    else:
        return None
    return stablehlo.convert(op.result.type, edits.reshape(made, shape_of(op.result)))


def _for_each(tokens: Value, codes: Codes) -> Value:
    count, rows, _ = shape_of(tokens)

    def fill(turn: Value, made: Value) -> Value:
        own = product(edits.at(tokens, [turn]), codes.one(partial(edits.at, index=[turn])), "cpu")
        place = [turn, edits.number(0), edits.number(0)]
        return stablehlo.dynamic_update_slice(made, edits.reshape(own, [1, *shape_of(own)]), place)

    return edits.fill(count, mlir.tensor_type("float32", [count, rows, codes.shape[1]]), fill)


def product(tokens: Value, codes: Codes, platform: str) -> Value:
    """`tokens @ codes.T`, in f32. On a GPU each token's is a sum, which XLA decodes inside."""
    count, (height, width) = shape_of(tokens)[0], codes.shape
    if platform != "cpu":
        rows_of = (stablehlo.slice(tokens, [n, 0], [n + 1, width], [1, 1]) for n in range(count))
        sums = (one_token.summed(token, codes.decoded(), 1) for token in rows_of)
        return stablehlo.concatenate([edits.reshape(each, [1, height]) for each in sums], 0)
    if count == 1 and _has_lanes(codes):
        return edits.reshape(
            one_token.in_lanes(tokens, codes.group, partial(_group, codes)), [1, height]
        )
    if count <= _FEW_TOKENS:
        large = height * width >= 16 * _TOKEN_BLOCK_ELEMENTS
        rows = max((1 + large) * _TOKEN_BLOCK_ELEMENTS // width, 1)
    else:
        rows = max(_BLOCK_ELEMENTS // width, _FEWEST_ROWS)
    if count <= _FEW_TOKENS or element_of(tokens) != "bf16":
        tokens = as_f32(tokens)

    # Parting the tokens' even and odd columns is far less work than interleaving the codes'.
    starts = (0, 1) if codes.paired else ()
    halves = [stablehlo.slice(tokens, [0, odd], [count, width], [1, 2]) for odd in starts]

    def times(some: Codes) -> Value:
        if not halves:
            return _dot(tokens, some)
        return stablehlo.add(*(_dot(half, some.half(odd)) for odd, half in enumerate(halves)))

    if (blocks := round(height / rows)) < 2:
        return times(codes)
    rows = math.ceil(height / blocks)  # One that would overhang is moved back by both slices alike.

    def fill(turn: Value, made: Value) -> Value:
        start, zero = stablehlo.multiply(turn, edits.number(rows)), edits.number(0)
        some = codes.taking(
            lambda part: stablehlo.dynamic_slice(part, [start, zero], [rows, shape_of(part)[1]])
        )
        return stablehlo.dynamic_update_slice(made, times(some), [zero, start])

    return edits.fill(blocks, mlir.tensor_type("float32", [count, height]), fill)


def _has_lanes(codes: Codes) -> bool:
    plain = codes.code == "int8" and codes.parts.keys() == {"values", "scales"}
    pieces, rest = divmod(codes.width, codes.group)
    return plain and not rest and codes.group in (32, 64) and pieces in _PIECES


def _group(codes: Codes, start: int) -> Value:
    """The columns that share one scale, decoded."""
    values = one_token.columns(codes.parts["values"], start, codes.group)
    scales = one_token.columns(codes.parts["scales"], start // codes.group, 1)
    return replace(codes, parts={"values": values, "scales": scales}, width=codes.group).decoded()


def _dot(tokens: Value, codes: Codes) -> Value:
    weight = stablehlo.convert(reshaped_type(tokens, codes.shape), codes.decoded(cpu=True))
    if 1 < shape_of(tokens)[0] <= _FEW_TOKENS:
        return few_tokens.weight_first(tokens, weight)
    made = mlir.tensor_type("float32", [shape_of(tokens)[0], codes.shape[0]])
    numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [1])
    return stablehlo.dot_general(made, tokens, weight, numbers)
