import numpy as np
import pytest

from hloflow.runtime.check.tolerance import Rule

TRUTH = np.random.default_rng(0).normal(size=(64, 32))
NOISE = np.random.default_rng(1).normal(size=(64, 32))


def changed(array, value, at=(3, 4)):
    copy = array.copy()
    copy[at] = value
    return copy


def test_one_wrong_token_fails_the_logic_check_though_the_whole_tensor_is_close():
    ours = changed(TRUTH, TRUTH[9] * (1 + 5e-4), at=9)
    assert np.linalg.norm(ours - TRUTH) / np.linalg.norm(TRUTH) < 1e-4
    assert not Rule(None).logic(ours, TRUTH).passed
    assert Rule(None).logic(TRUTH * (1 + 1e-5), TRUTH).passed


@pytest.mark.parametrize(("times", "passes"), [(1, True), (2.5, True), (4, False)])
def test_shipped_error_is_held_to_the_frameworks_own(times, passes):
    ours, native = TRUTH + 0.02 * times * NOISE[::-1], TRUTH + 0.02 * NOISE
    assert Rule("bfloat16").shipped(ours, TRUTH, native).passed == passes


@pytest.mark.parametrize("rule", [Rule(None), Rule("float16"), Rule(None, rtol=9, atol=9)])
def test_integers_nan_and_infinity_are_exact_under_any_rule(rule):
    integers = np.arange(2**60, 2**60 + 12).reshape(3, 4)
    assert rule.shipped(integers, integers, integers).passed
    assert not rule.shipped(changed(integers, 2**60 + 1, (0, 0)), integers, integers).passed
    for special in (np.nan, np.inf):
        there = changed(TRUTH, special)
        assert rule.shipped(there, there, there).passed
        assert not rule.shipped(TRUTH, there, there).passed
        assert not rule.shipped(there, TRUTH, TRUTH).passed
        assert not rule.shipped(changed(TRUTH, -np.inf), there, there).passed


def test_output_where_the_truth_is_all_zero_fails():
    assert not Rule(None).logic(TRUTH * 1e-9, TRUTH * 0).passed


def test_kl_and_top1_are_the_textbook_ones():
    truth, ours = np.log([[0.5, 0.25, 0.25]] * 2), np.log([[0.25, 0.5, 0.25], [0.5, 0.25, 0.25]])
    measure, agreement = Rule(None).divergence(ours + 3, truth, None, "case")
    assert (agreement.kl, agreement.top1) == (pytest.approx(0.25 * np.log(2) / 2), 0.5)
    assert not measure.passed
