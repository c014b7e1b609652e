"""Finds the zeros that a download leaves in a file that it gave its full length in advance.

Zeros that are meant fill whole tensors, rows or columns, or are scattered. A *hole* is a run of
them that begins or ends partway along a row of dense values: it follows the file, not the model.
"""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError
from hloflow.spec.options import ZEROS
from hloflow.storage.tensors.lazy import Elementwise, LazyTensor, RawTensor
from hloflow.storage.tensors.repacking import viewed

_NARROWEST, _FEWEST_ZEROS, _SAMPLE_BYTES = 16, 4, 8
_DENSE = 0.9
_RUNS_EXAMINED = 3
"""Each costs two small reads, and a pruned weight may have thousands."""

_STARTS_AS_ZEROS = re.compile(r"bias|lora_(B|embedding_A)|mean|num_batches|g_idx|zero")
_GAIN = re.compile(r"(weight|scale|gamma)$")


def refusal(url: str, cause: str) -> InputError:
    return InputError(
        f"{url} looks only partly written: {cause}",
        "A download or copy that sets a file's length first leaves it so. Let it finish, or fetch "
        "the file again.",
        f"If the zeros are meant, pass --allow {ZEROS}.",
        incomplete=True,
    )


@dataclass(frozen=True)
class HoleChecked(Elementwise):
    """Another tensor, unchanged, unless it has a hole. Only the start of each row is looked at."""

    name: str
    url: str

    def chunks(self) -> Iterator[memoryview]:
        if (matrix := _as_matrix(self.source)) is None:
            yield from self.source.chunks()
            return
        step, position, empty = matrix.nbytes // matrix.shape[0], 0, []
        for chunk in self.source.chunks():
            starts = np.arange(-position % step, len(chunk), step)[:, None]
            places = np.minimum(starts + np.arange(_SAMPLE_BYTES), len(chunk) - 1)
            empty.append(~np.frombuffer(chunk, np.uint8)[places].any(axis=1))
            position += len(chunk)
            yield chunk
        runs = np.flatnonzero(np.diff(np.concatenate([[False], *empty, [False]]))).reshape(-1, 2)
        longest = runs[np.argsort(runs[:, 0] - runs[:, 1])[:_RUNS_EXAMINED]].tolist()
        for first, stop in longest:
            if stop - first > 1 and _is_hole(matrix, first, stop):
                cause = f"{self.name} has {stop - first} rows of zeros, and a row that is cut"
                raise refusal(self.url, cause)


def _as_matrix(tensor: LazyTensor) -> LazyTensor | None:
    """A convolution's row is a whole filter."""
    if len(shape := tensor.shape) < 2 or 0 in shape:
        return None
    width = shape[-1] if shape[-1] >= _NARROWEST else math.prod(shape[1:])
    if width < _NARROWEST:
        return None
    return tensor if len(shape) == 2 else viewed(tensor, (math.prod(shape) // width, width))


def _filled(tensor: LazyTensor, start: int, stop: int) -> Array:
    """For these rows, which elements have a bit set."""
    rows = tensor.rows(max(start, 0), min(stop, tensor.shape[0])).read()
    return np.asarray(rows[..., None].view(np.uint8).any(axis=-1))


def _is_hole(matrix: LazyTensor, first: int, stop: int) -> bool:
    """`first:stop` are the rows that start with zeros."""
    before, after = _filled(matrix, first - 2, first + 1), _filled(matrix, stop - 2, stop + 1)
    sides = ((before[:-1], before[-1]), (after[:0:-1, ::-1], after[0]))
    return any(not inner.any() and _breaks_off(outer, matrix) for outer, inner in sides)


def _breaks_off(rows: Array, tensor: LazyTensor) -> bool:
    """Whether dense rows end in zeros, in columns that the row before has values in."""
    if not len(rows) or not rows[-1].any():
        return False
    if not (zeros := int(rows[-1, ::-1].argmax())):
        return False
    above, rest = rows[:-1, -zeros:], rows.reshape(-1)[:-zeros]
    if zeros < max(_FEWEST_ZEROS, _SAMPLE_BYTES // dtypes.named(tensor.dtype).itemsize):
        # So few zeros are evidence only among floats that are never zero otherwise.
        return bool(tensor.dtype in dtypes.CASTABLE and above.size and rest.all())
    return bool(rest.mean() >= _DENSE and (not above.size or above.mean() >= _DENSE))


def hole_at_the_end(tensors: Mapping[str, RawTensor]) -> str | None:
    """What shows that one file's tensors stop early. It takes one small read unless they may."""
    lost: dict[str, RawTensor] = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].offset):
        if not tensor.nbytes:
            continue
        if not _is_zero_at(tensor, 1):
            break
        if not (_is_zero_at(tensor, 0) and _is_zero_at(tensor, 0.5) and _is_zero_at(tensor, 0.25)):
            stops = _stops_early(name, tensor)
            return f"it is all zeros from partway through {name} to its end" if stops else None
        lost |= {} if _STARTS_AS_ZEROS.search(name) else {name: tensor}
        if len(lost) > 1 and any(len(each.shape) > 1 for each in lost.values()):
            return f"it is all zeros from {name} or earlier to its end"
    return None


def _is_zero_at(tensor: RawTensor, share: float) -> bool:
    size = min(2 * _SAMPLE_BYTES, tensor.nbytes)
    start = int(share * (tensor.nbytes - size))
    return not viewed(tensor, (tensor.nbytes,), "uint8").rows(start, start + size).read().any()


def _stops_early(name: str, tensor: RawTensor) -> bool:
    matrix = _as_matrix(tensor)
    if len(tensor.shape) == 1 and _GAIN.search(name):
        matrix = viewed(tensor, (1, *tensor.shape))
    if (rows := matrix) is None:
        return False
    end = bisect.bisect(
        range(rows.shape[0]), False, key=lambda n: not _filled(rows, n, n + 1).any()
    )
    return end > 0 and _breaks_off(_filled(rows, end - 2, end), rows)
