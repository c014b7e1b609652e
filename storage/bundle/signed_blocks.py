"""Reading parts of a signed file, each checked against the bytes that were signed.

A signature has one digest for a whole file, and a weight's checksum can be forged. So the pass that
checks the signature also takes a cryptographic digest of each block, from the very same bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import blake3

from hloflow.spec.sizes import KIB
from hloflow.storage.fs import files

BLOCK_BYTES = 256 * KIB
"""It divides the size of the chunks in which files are read."""

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class SignedBlocks:
    """By path, the digests of a file's blocks, one after another. It is empty without a key."""

    blocks: dict[str, bytes] = field(default_factory=dict)

    def learning(self, path: str, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        """Pass a whole file's chunks on to the code that checks its signature."""
        found = bytearray()
        for chunk in chunks:
            for start in range(0, len(chunk), BLOCK_BYTES):
                found += blake3.blake3(chunk[start : start + BLOCK_BYTES]).digest()
            yield chunk
        self.blocks[path] = bytes(found)

    def covers(self, path: str, url: str, offset: int, data: memoryview) -> bool:
        """Whether these are the signed bytes at `offset`. The rest of their end blocks is read."""
        stop = offset + len(data)
        for start in range(offset - offset % BLOCK_BYTES, stop, BLOCK_BYTES):
            end, hasher = start + BLOCK_BYTES, blake3.blake3()
            if start < offset:
                hasher.update(files.read_bytes(url, start, offset - start))
            hasher.update(data[max(start - offset, 0) : end - offset])
            if stop < end:
                hasher.update(files.read_bytes(url, stop, end - stop))
            place = start // BLOCK_BYTES * _DIGEST_BYTES
            if not self.blocks.get(path, b"").startswith(hasher.digest(), place):
                return False
        return True
