import pytest

from hloflow.spec.errors import InputError, first_line


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (InputError("it is empty", "Fill it."), "it is empty"),
        (ValueError("\n  a cause\nand details\n"), "a cause"),
        (AssertionError(), "AssertionError"),
        (OSError(" \n"), "OSError"),
    ],
)
def test_first_line_always_names_something(error, line):
    assert first_line(error) == line
