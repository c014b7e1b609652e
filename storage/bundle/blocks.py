"""Checksums of a tensor's blocks, by which a part of it is checked without reading the rest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import xxhash

from hloflow.spec.sizes import MIB

BLOCK_BYTES = MIB
"""Part of the bundle format."""

WORTH_RECORDING_BYTES = 32 * MIB
"""A smaller tensor is soon read once, which spares every conversion a second hash of its bytes."""

_CHARACTERS = 16


class BlockChecksums:
    """Takes them from a tensor's bytes as they pass."""

    def __init__(self) -> None:
        self._done: list[str] = []
        self._state, self._filled = xxhash.xxh3_64(), 0

    def passing(self, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            rest = chunk
            while len(rest):
                piece, rest = rest[: BLOCK_BYTES - self._filled], rest[BLOCK_BYTES - self._filled :]
                self._state.update(piece)
                self._filled = (self._filled + len(piece)) % BLOCK_BYTES
                if not self._filled:
                    self._done.append(self._state.hexdigest())
                    self._state.reset()
            yield chunk

    @property
    def text(self) -> str:
        """Each block's XXH3-64 in hex, one after another."""
        return "".join(self._done) + (self._state.hexdigest() if self._filled else "")


def covering(start: int, stop: int, size: int) -> tuple[int, int]:
    """A range of a tensor of `size` bytes, widened to whole blocks."""
    return start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, size)


def match(checksums: str, start: int, data: memoryview) -> bool:
    """Whether whole blocks, which begin at `start` in their tensor, are as they were."""
    starts = range(0, len(data), BLOCK_BYTES)
    found = "".join(xxhash.xxh3_64_hexdigest(data[at : at + BLOCK_BYTES]) for at in starts)
    return checksums.startswith(found, start // BLOCK_BYTES * _CHARACTERS)
