import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloflow.spec.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("1024", 1024), ("4GiB", 4 << 30), (" 1.5 gb", 1_500_000_000), ("2k", 2000)]
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text) == size


@given(st.integers(0, 1 << 50))
def test_printed_size_parses_back_to_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
