"""What exists only in a factory's process, written to the cache for workers to stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hloflow.spec import digests
from hloflow.spec.dtypes import Array
from hloflow.storage.cache import Cache
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import AbsentTensor, as_bytes


def keep(parts: Sequence[bytes | memoryview], suffix: str, cache: Cache) -> str:
    """Put in the cache what is only in this process, named by content for a second run to find."""
    key = digests.digest_of([digests.digest(part) for part in parts])
    url = cache.place("unpacked", key + suffix)
    if files.stat(url) is None:
        with files.create(url) as writer:
            for part in parts:
                writer.write(part)
    return url


def keep_arrays(arrays: Mapping[str, Array], cache: Cache) -> str:
    header = encode_header({n: AbsentTensor(a.dtype.name, a.shape) for n, a in arrays.items()})
    return keep([header, *map(as_bytes, arrays.values())], ".safetensors", cache)
