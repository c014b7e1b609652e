"""The scanner of MLIR text. It knows strings, comments and constants, and copies all else."""

from __future__ import annotations

import itertools
import math
import re

import numpy as np

from hloflow.ir import limits
from hloflow.ir.scan import skeleton
from hloflow.ir.scan.skeleton import Payload, Skeleton
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError
from hloflow.storage.fs.byte_ranges import RangeReader
from hloflow.storage.tensors.encodings import DecimalTensor, HexTensor

_BLOCK_BYTES = 1 << 14
_LOOKAHEAD = 512
_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_WORD = rb"\w$.%@#!^"
# A word counts only with text after it, so that one cut short by a block's end never does.
_PLAIN = re.compile(
    rb'(?:[^%(word)s"/{]++|%(string)s|//[^\n]*+\n|/(?=[^/])|\{(?=(?s:..))(?!-#)'
    rb'|dense<(?:[^>"/]{0,2048}+(?<!\.\.\.)>'
    rb'|"0x[^"]{0,2048}+">(?!\s*:\s*tensor<[\dx]*i1>))%(ahead)s'
    rb'|\#vhlo\.tensor_v1<dense|(?!dense(?:_resource)?\s*<|opaque<"_?elided)[%(word)s]++%(ahead)s'
    rb")*+" % {b"word": _WORD, b"string": _STRING, b"ahead": b"(?=(?s:.){%d})" % _LOOKAHEAD}
)
_KEY = rb"(%s|[\w$.-]++)" % _STRING
_DENSE = re.compile(rb'dense\s*<\s*("0x|\[|\.\.\.|"_*elided)?')
_RESOURCE = re.compile(rb"dense_resource\s*<\s*%s(?=\s*>)" % _KEY)
_TYPE = re.compile(rb"\s*>(?=\s*:\s*tensor<((?:\d{1,18}x){0,64})(complex<\w+>|\w+)>)")
_IN_METADATA = re.compile(rb'%s\s*:\s*"0x|(#-\})|%s|//[^\n]*\n|[\w$.-]+' % (_KEY, _STRING))
_NOT_CODE = re.compile(rb"%s|//[^\n]*|->|>=|<=" % _STRING)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{<>}])\n"))
_BRACKET_STEPS = bytes.maketrans(b"([{<>}])", b"\x01\x01\x01\x01\xff\xff\xff\xff")
_RESULTS = re.compile(rb"%[\w$.:-]++\s*+=(?!\s*+%)")
_ALIGNMENT_DIGITS = 8


class TextScanner:
    def __init__(self, reader: RangeReader, name: str) -> None:
        self._reader = reader
        self._name = name
        self._position = 0
        self._line = 1
        self._parts: list[bytes] = []
        self._kept = 0
        self._payloads: list[Payload] = []
        self._uses: dict[int, tuple[str, str, Shape, str]] = {}
        """By part, the key, type and place of each `dense_resource`, whose data comes last."""
        self._blobs: dict[str, range] = {}
        self._lengths: list[int] = []

    @property
    def _where(self) -> str:
        return f"{self._name}, line {self._line}"

    def run(self) -> Skeleton:
        count = _BLOCK_BYTES
        while self._position < self._reader.size:
            block = self._reader.read(self._position, count)
            last = len(block) < count
            plain = _PLAIN.match(block + b"\n" * _LOOKAHEAD if last else block)
            if plain and plain.end():
                self._copy(block[: plain.end()])
                count = _BLOCK_BYTES
            elif self._take_special(block):
                count = _BLOCK_BYTES
            elif last or (block.startswith(b'"') and b"\n" in block):
                if b"\n" not in block.rstrip():
                    raise skeleton.truncated(self._where, "a string")
                raise self._damaged("a string isn't closed")
            elif count > limits.MAX_SKELETON_BYTES // 4:
                raise limits.too_large(self._name)
            else:
                count *= 4
        for part, use in self._uses.items():
            self._parts[part] = self._resolve(*use).encode()
        text = b"".join(self._parts)
        self._check_outline(text)
        return Skeleton("StableHLO text", text, tuple(self._payloads))

    def _emit(self, text: bytes) -> None:
        self._parts.append(text)
        self._line += text.count(b"\n")
        self._kept += len(text)
        if self._kept > limits.MAX_SKELETON_BYTES:
            raise limits.too_large(self._name)

    def _copy(self, text: bytes) -> None:
        self._emit(text)
        self._position += len(text)

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._where}: {cause}", "Correct that line, or export it again.")

    def _take_special(self, block: bytes) -> bool:
        """Deal with the constant or the metadata that starts `block`, if one does."""
        if block.startswith(b"{-#"):
            self._take_metadata()
        elif block.startswith(b'opaque<"'):
            raise skeleton.elided(self._where)
        elif resource := _RESOURCE.match(block):
            self._take_resource(resource)
        elif block.startswith(b"dense_resource") and b"<" in block[:_LOOKAHEAD]:
            if self._reader.find(b">", self._position) is None:
                raise skeleton.truncated(self._where, "a constant")
            raise self._damaged("a dense_resource has no name")
        elif dense := _DENSE.match(block):
            if dense[1] == b'"0x':
                self._take_hex(self._position + dense.end())
            elif dense[1] == b"[":
                self._take_list(self._position + dense.end() - 1)
            elif dense[1]:
                raise skeleton.elided(self._where)
            else:
                self._copy(dense[0])
        else:
            return False
        return True

    def _type_after(self, position: int) -> tuple[str, Shape, int] | None:
        """The type that follows a payload, and where its attribute's `>` ends."""
        found = _TYPE.match(self._reader.read(position, 4 * _LOOKAHEAD))
        dtype = dtypes.BY_MLIR.get(found[2].decode()) if found else None
        if not found or not dtype:
            return None
        return dtype.name, tuple(map(int, found[1].split(b"x")[:-1])), position + found.end()

    def _leave_to_parser(self, end: int) -> None:
        if end - self._position > limits.MAX_SKELETON_BYTES:
            raise limits.too_large(self._name)
        self._copy(self._reader.read(self._position, end - self._position))

    def _replace(self, payload: Payload, end: int, lines: int = 0) -> None:
        self._emit(skeleton.stand_in(payload, self._payloads).encode() + b"\n" * lines)
        self._position = end

    def _end_of_hex(self, start: int) -> int:
        # Layers repeat their sizes, so try those first and spare reading the digits. A quote
        # there, and then a type of just that size, can only be this payload's own end.
        for digits in self._lengths:
            if self._reader.read(start + digits, 1) == b'"':
                typed = self._type_after(start + digits + 1)
                if typed and 2 * dtypes.byte_size(typed[0], typed[1]) == digits:
                    return start + digits
        end = self._reader.find(b'"', start)
        if end is None:
            raise skeleton.truncated(self._where, "a constant")
        if end - start > 1 << 20:
            self._lengths = sorted([end - start, *self._lengths])[:8]
        return end

    def _hex_payload(
        self, dtype: str, shape: Shape, digits: range, where: str, key: str | None = None
    ) -> Payload:
        if len(digits) % 2:
            needs = 2 * dtypes.byte_size(dtype, shape)
            type_name = skeleton.type_text(dtype, shape)
            raise skeleton.wrong_length(where, f"{len(digits)} hex digits", type_name, needs)
        span = self._reader.span
        data = HexTensor("uint8", (len(digits) // 2,), span.file, span.offset + digits.start)
        written = span.part(digits.stop - 2 * data.nbytes, 2 * data.nbytes)
        return Payload(skeleton.stored_tensor(dtype, shape, data, where), "hex", written, key)

    def _take_hex(self, start: int) -> None:
        end = self._end_of_hex(start)
        typed = self._type_after(end + 1)
        if not typed:
            return self._leave_to_parser(end + 1)
        dtype, shape, after = typed
        splat = end - start == 2 * dtypes.named(dtype).itemsize
        if splat and dtype != "bool":
            return self._leave_to_parser(after)
        if splat and math.prod(shape) > 8:
            self._emit(b"dense<false>" if self._reader.read(start, 2) == b"00" else b"dense<true>")
            self._position = after
            return None
        return self._replace(self._hex_payload(dtype, shape, range(start, end), self._where), after)

    def _take_list(self, start: int) -> None:
        end, commas, lists, lines, commented = start, 0, 0, 0, False
        for block in self._reader.blocks(start):
            body, closed, _ = block.partition(b">")
            end += len(body)
            commas += body.count(b",")
            lists += body.count(b"[")
            lines += body.count(b"\n")
            commented = commented or b"/" in body or b'"' in body
            if closed:
                break
        else:
            raise skeleton.truncated(self._where, "a constant")
        typed = self._type_after(end)
        if commented or not typed or not math.prod(typed[1]):
            return self._copy(self._reader.read(self._position, start - self._position))
        dtype, shape, after = typed
        type_name = skeleton.type_text(dtype, shape)
        numbers = math.prod(shape) * (2 if dtypes.named(dtype).kind == "complex" else 1)
        if commas + 1 != numbers:
            raise skeleton.wrong_length(self._where, f"{commas + 1} numbers", type_name, numbers)
        needed = sum(itertools.accumulate(shape[:-1], lambda a, b: a * b, initial=1))
        if lists != needed:
            raise skeleton.wrong_length(self._where, f"{lists} lists", type_name, needed)
        text = self._reader.span.part(start, end - start)
        return self._replace(Payload(DecimalTensor(dtype, shape, text), "list", text), after, lines)

    def _take_resource(self, found: re.Match[bytes]) -> None:
        key = _key(found[1])
        if key == "__elided__":
            raise skeleton.elided(self._where)
        typed = self._type_after(self._position + found.end())
        if not typed:
            raise self._damaged(f"the resource {key} isn't followed by a tensor type that we read")
        dtype, shape, self._position = typed
        self._uses[len(self._parts)] = key, dtype, shape, self._where
        self._emit(b"")

    def _take_metadata(self) -> None:
        """Note where each blob of a `{-# … #-}` section is. The skeleton needs none of it."""
        while block := self._reader.read(self._position, _BLOCK_BYTES):
            found = next((m for m in _IN_METADATA.finditer(block) if m[1] or m[2]), None)
            if not found:
                full = len(block) == _BLOCK_BYTES
                self._position += len(block) - (_LOOKAHEAD if full else 0)
                continue
            self._position += found.end()
            if found[2]:
                return
            end = self._reader.find(b'"', self._position)
            if end is None:
                break
            self._blobs[_key(found[1])] = range(self._position + _ALIGNMENT_DIGITS, end)
            self._position = end + 1
        raise skeleton.truncated(self._where, "its resources")

    def _resolve(self, key: str, dtype: str, shape: Shape, where: str) -> str:
        if key not in self._blobs:
            raise InputError(
                f"{where}: the resource {key} has no data: it was elided, or the file is truncated",
                "Save the module again in full, with its dialect_resources section.",
            )
        payload = self._hex_payload(dtype, shape, self._blobs[key], where, key)
        return skeleton.stand_in(payload, self._payloads)

    def _check_outline(self, text: bytes) -> None:
        """Refuse what would overflow the stock parser's stack, or keep it busy for long."""
        code = _NOT_CODE.sub(b"", text)
        steps = np.frombuffer(code.translate(_BRACKET_STEPS, _NOT_BRACKETS), np.int8)
        newlines = steps == ord("\n")
        too_deep = np.cumsum(steps * ~newlines, dtype=np.int32) > limits.MAX_BRACKETS
        if too_deep.any():
            first = np.argmax(too_deep)
            where = f"{self._name}, line {np.count_nonzero(newlines[:first]) + 1}"
            raise limits.too_deep(where, "brackets", limits.MAX_BRACKETS)
        if code.count(b"=") > limits.MAX_OPS and _RESULTS.subn(b"", code)[1] > limits.MAX_OPS:
            raise limits.too_many_ops(self._name)


def _key(written: bytes) -> str:
    return written.strip(b'"').decode()
