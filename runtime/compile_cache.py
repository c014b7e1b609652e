"""Executables that were compiled before, by a conversion or on loading. This loads no compiler."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field

from hloflow.runtime.targets.target import Target
from hloflow.spec import digests
from hloflow.spec.manifest import Memory, Products
from hloflow.storage.cache import Cache
from hloflow.storage.code_digest import code_digest


@dataclass(frozen=True)
class Built:
    """What the compiler made of a program."""

    raw: bytes = field(repr=False)
    """XLA's serialised executable. It is empty for one that `needs_device`."""
    memory: Memory
    needs_device: str | None = None
    """Why only the device itself can compile this program, if that is so."""


@dataclass(frozen=True)
class CacheEntry:
    """The place in the cache for one program's executable."""

    cache: Cache
    key: str

    @classmethod
    def of(
        cls, cache: Cache, program: bytes, target: Target, products: Products, devices: object = ()
    ) -> CacheEntry:
        """Named by the program's bytes, never by what a bundle calls it.

        `devices` describes those that are present, where the compiler's result depends on them.
        """
        settings = code_digest("hloflow.runtime.xla.compiler"), os.environ.get("XLA_FLAGS", "")
        made_from = digests.digest(program), target, target.build(products), devices, settings
        return cls(cache, digests.digest_of(*made_from))

    def get(self) -> Built | None:
        entry = self.cache.get("executables", self.key)
        if entry is None:
            return None
        head, _, raw = entry.partition(b"\n")
        memory, needs_device = json.loads(head)
        return Built(raw, Memory(**memory), needs_device)

    def put(self, built: Built) -> None:
        head = json.dumps([built.memory.model_dump(), built.needs_device])
        self.cache.put("executables", self.key, head.encode() + b"\n" + built.raw)
