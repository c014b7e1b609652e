"""The digests that a signature needs, as tasks. The key itself stays with the driver."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from hloflow.spec.manifest import FileRecord
from hloflow.spec.sizes import GIB
from hloflow.storage.bundle.signature import sha256_of
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.dest.draft import Draft


def file_groups(draft: Draft) -> list[dict[str, FileRecord]]:
    """About a GiB for each task."""
    groups, total = defaultdict[int, dict[str, FileRecord]](dict), 0
    for path, record in draft.bundle.manifest.files.items():
        groups[total // GIB][path] = record
        total += record.size
    progress.report("sign", total=total, unit="bytes")
    progress.report("sign")
    return list(groups.values())


def digest_files(root: str, records: Mapping[str, FileRecord]) -> dict[str, bytes]:
    """Read some of a bundle's files back, for its signature."""
    found = sha256_of(root, records)
    progress.report("sign", sum(record.size for record in records.values()))
    return found
