import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloflow.spec.packing import Packing
from hloflow.storage.tensors.packed import decode
from hloflow.tasks.steps.quantise.rounding import ErrorFeedback, quantise

STEPS = {"int8": 127, "uint4": 5, "float8_e4m3fn": 8}
"""No value moves by more than its group's largest divided by this."""


def round_trip(rows, code, group, guide=None, dtype="float32"):
    packing = Packing(
        dtype=dtype,
        shape=rows.shape,
        code=code,
        grid=rows.shape,
        order=(0, 1),
        block=(1, min(group, rows.shape[1])),
        parts=("values", "scales"),
    )
    parts = quantise(rows.copy(), packing, guide)
    assert code != "uint4" or max(parts["values"].max(), parts["zeros"].max()) <= 15
    small = {"scales": parts["scales"].astype("f4")}
    small |= {"zeros": parts["zeros"]} if code == "uint4" else {}
    return decode(packing.replace(code=code.replace("uint4", "uint8")), parts["values"], 0, small)


def inputs(width, seed=0):
    """Tokens that vary mostly in a few directions, as real ones do."""
    rng = np.random.default_rng(seed)
    mix = np.random.default_rng(9).normal(size=(8, width))
    return (rng.normal(size=(999, 8)) @ mix + 0.1 * rng.normal(size=(999, width))).astype("f4")


@given(
    st.sampled_from(list(STEPS)),
    st.tuples(st.integers(1, 6), st.integers(1, 70)),
    st.integers(2, 80),
    st.integers(-30, 30),
    st.sampled_from([0, 5]),
)
def test_each_value_stays_near_itself_at_any_width_and_scale(code, shape, group, power, shift):
    rows = ((np.random.default_rng(0).normal(size=shape) + shift) * 10.0**power).astype("f4")
    made = round_trip(rows, code, group)
    for start in range(0, shape[1], group):
        own, error = (np.abs(each[:, start : start + group]) for each in (rows, made - rows))
        assert (error.max(1) <= own.max(1) / STEPS[code] * 1.05).all()


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("code", STEPS)
def test_zero_rows_stay_zero_and_the_types_limit_stays_finite(code, dtype, guided):
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    limit = float(ml_dtypes.finfo(kind).max)
    rows = np.random.default_rng(0).normal(size=(6, 40)).astype("f4")
    rows[0], rows[1, 3], rows[2, :2], rows[3], rows[4] = 0, limit, (-limit, limit), -limit, 1e-42
    guide = ErrorFeedback.of([inputs(40).T @ inputs(40)]) if guided else None
    made = round_trip(rows, code, 16, guide, dtype)
    assert not made[0].any()
    assert np.isfinite(made.astype(kind)).all()
    extreme = np.abs(rows) == limit
    np.testing.assert_allclose(made[extreme], rows[extreme], rtol=0.25)
    assert np.abs(made[5] - rows[5]).max() < 0.6


@pytest.mark.parametrize("code", STEPS)
def test_a_guide_halves_the_error_on_other_inputs_of_its_kind(code):
    rows, seen = np.random.default_rng(1).normal(size=(50, 150)).astype("f4"), inputs(150)
    guide = ErrorFeedback.of([each.T @ each for each in np.split(seen, [80], axis=1)])
    plain, guided = (
        np.linalg.norm(inputs(150, 2) @ (round_trip(rows, code, 32, own) - rows).T)
        for own in (None, guide)
    )
    assert guided < plain / 2


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_inputs_that_say_nothing_give_no_guide(value):
    assert ErrorFeedback.of([np.full((4, 4), value, "f4")]) is None
