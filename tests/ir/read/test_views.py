"""A view's arithmetic agrees with NumPy's."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hloflow.ir.read.views import View, as_rows

SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4).map(tuple)


def elements(view):
    found = np.array(view.offset)
    for size, stride in view.factors:
        found = np.add.outer(found, np.arange(size) * stride)
    return found.reshape([math.prod(size for size, _ in axis) for axis in view.axes])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SHAPES, st.data())
def test_a_view_has_the_elements_that_numpy_gives(shape, data):
    view, array = View.of(shape), np.arange(math.prod(shape)).reshape(shape)
    for kind in data.draw(st.lists(st.sampled_from("trs"), max_size=5)):
        if kind == "t":
            order = data.draw(st.permutations(range(array.ndim)))
            view, array = view.transposed(order), array.transpose(order)
        elif kind == "r":
            first = data.draw(st.sampled_from([n for n in range(1, 13) if array.size % n == 0]))
            array = array.reshape(first, -1)
            view = view.reshaped(array.shape)
        else:
            parts = [
                range(n)[data.draw(st.integers(0, n - 1)) :: data.draw(st.integers(1, 2))]
                for n in array.shape
            ]
            parts = [part[: data.draw(st.integers(1, len(part)))] for part in parts]
            array = array[np.ix_(*parts)]
            view = view.sliced([p.start for p in parts], array.shape, [p.step for p in parts])
        if view is None:
            return
        np.testing.assert_array_equal(elements(view), array)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(SHAPES, st.data())
def test_each_stored_row_has_just_the_elements_of_its_view(grid, data):
    axes = data.draw(st.sets(st.integers(0, len(grid) - 1), min_size=1))
    shape = data.draw(st.sampled_from([grid, (math.prod(grid),)]))
    sizes = [1 if axis in axes else size for axis, size in enumerate(grid)]
    corners = list(np.ndindex(*(size if axis in axes else 1 for axis, size in enumerate(grid))))
    views = [View.of(shape).reshaped(grid).sliced(at, sizes, [1] * len(grid)) for at in corners]
    if len(views) == 1:
        assert as_rows(shape, views) is None
        return
    stacking, rows = as_rows(shape, views)
    stored = np.empty(stacking.stored_shape, int)
    stacking.as_grid(stored)[...] = np.arange(stored.size).reshape(stacking.grid)
    assert sorted(rows) == list(range(len(views)))
    for view, row in zip(views, rows, strict=True):
        np.testing.assert_array_equal(stored[row].ravel(), elements(view).ravel())


def test_uneven_parts_are_no_rows():
    whole = View.of((4, 6))
    assert as_rows((4, 6), [whole.sliced((0, 0), (1, n), (1, 1)) for n in (6, 2)]) is None
    assert as_rows((4, 6), [whole.sliced((0, at), (4, 2), (1, 1)) for at in (0, 3)]) is None
