"""Looking inside executables: their collectives, and the architectures of their cubins."""

import collections
import re
import struct

_RIEGELI_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_BLOCK = 1 << 16
_CUDA_MACHINE = 190


def collectives(hlo):
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return dict(collections.Counter(re.findall(rf" ({names})(?:-start)?\(", hlo)))


def _varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _unsnappy(data):
    size, at = _varint(data, 0)
    out = bytearray()
    while len(out) < size:
        kind, high = data[at] & 3, data[at] >> 2
        extra = (max(high - 59, 0), 1, 2, 4)[kind]
        number = int.from_bytes(data[at + 1 : at + 1 + extra], "little")
        at += 1 + extra
        if kind == 0:
            length = (number if extra else high) + 1
            out += data[at : at + length]
            at += length
        else:
            length, back = (
                ((high & 7) + 4, high >> 3 << 8 | number) if kind == 1 else (high + 1, number)
            )
            for _ in range(length):
                out.append(out[-back])
    return bytes(out)


def records(executable):
    """Its riegeli file's chunks, unpacked. Newer XLA puts one in another."""
    if _RIEGELI_SIGNATURE not in executable:
        return executable
    file = executable[executable.index(_RIEGELI_SIGNATURE) :]
    blocks = (file[start + 24 : start + _BLOCK] for start in range(0, len(file), _BLOCK))
    executable, at, held = b"".join(blocks), 40, b""  # Each block has a header of its own.
    while at + 40 < len(executable) and executable[at + 24] == ord("r"):
        size = int.from_bytes(executable[at + 8 : at + 16], "little")
        chunk, at = executable[at + 40 : at + 40 + size], at + 40 + size
        sizes, start = _varint(chunk, 1)
        values = chunk[start + sizes :]
        assert chunk[:1] in (b"\0", b"s"), "compressed, and not by snappy"
        held += _unsnappy(values[_varint(values, 0)[1] :]) if chunk[0] else values
    return records(held)


def architectures(executable):
    held, found = records(executable), set()
    for start in (match.start() for match in re.finditer(b"\x7fELF", held)):
        abi, machine, flags = struct.unpack_from("<8xB9xH28xI", held, start)
        if machine == _CUDA_MACHINE:
            found.add(f"sm_{(flags >> 8 if abi >= 8 else flags) & 0xFF}")
    return found
