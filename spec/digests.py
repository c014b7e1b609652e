"""Digests and checksums of content.

Files and jobs are named by BLAKE3, which `b3sum` can check. Each tensor also has an XXH3-128
checksum of its bytes: fast enough to check on every load, and the same in either store.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

import blake3
import xxhash


def digest(data: bytes | memoryview) -> str:
    return blake3.blake3(data).hexdigest()


def digest_of(*parts: object) -> str:
    """The digest of JSON-like values. Anything else counts by its `repr`."""
    return digest(json.dumps(parts, sort_keys=True, default=repr).encode())


def checksum(chunks: Iterable[bytes | memoryview]) -> str:
    """The checksum of a tensor whose C-ordered bytes come in `chunks`."""
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()
