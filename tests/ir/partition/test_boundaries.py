import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from hloflow.ir.partition import boundaries


def heaviest(costs, cuts):
    return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.integers(1, 6))
def test_balanced_cuts_are_as_good_as_brute_force(costs, parts):
    candidates = list(range(1, len(costs)))
    cuts = boundaries.balanced(candidates, costs, [1] * (len(costs) + 1), parts)
    assert cuts == sorted(set(cuts)) and len(cuts) == min(parts, len(costs)) - 1
    choices = itertools.combinations(candidates, len(cuts))
    assert heaviest(costs, cuts) == min(heaviest(costs, choice) for choice in choices)


@given(
    unit=st.lists(st.integers(0, 4), min_size=2, max_size=30),
    count=st.integers(3, 12),
    head=st.integers(1, 5),
)
def test_repeats_are_cut_once_a_period_at_the_narrow_place(unit, count, head):
    unit = [9, *unit]
    ops = [*range(100, 100 + head), *unit * count, 200]
    starts = [head + len(unit) * index for index in range(count + 1)]
    widths = [1 if position in starts else 5 for position in range(len(ops) + 1)]
    assert boundaries.at_repeats(ops, [op == 9 for op in ops], widths) == starts


def test_no_cut_falls_where_a_tuple_is_live():
    widths = [0, 1, math.inf, 1, 0]
    assert boundaries.at_repeats([7] * 4, [True] * 4, widths) == [1, 3]
