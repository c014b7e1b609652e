"""`--matmul-precision fast` is judged by its own rounding. A CPU that rounds plays the device."""

import runpy

import numpy as np
import pytest

from hloflow.runtime.check.chain import check_stored, stored_cases
from hloflow.runtime.check.rounding import OnCpu
from hloflow.runtime.check.tolerance import LOGIC_BOUND, bundle_rule
from hloflow.runtime.check.verdict import Findings
from hloflow.runtime.targets.target import TARGETS
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.operations.audit.against import validate_against
from hloflow.tasks.steps.validate.running import OpenPlan
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly

TF32, BF16 = TARGETS["cuda:h100"].product_bits, TARGETS["tpu:v5e"].product_bits


def device_for(bundle, rounds, claims):
    return type("Device", (OnCpu,), {"product_bits": claims})(bundle, rounds)


def judged(bundle, *, rounds, claims):
    device = device_for(bundle, rounds, claims)
    return check_stored(device, bundle, bundle_rule(bundle.manifest), Findings())


@pytest.fixture(scope="module")
def fast(example, tmp_path_factory):
    dest = tmp_path_factory.mktemp("fast") / "b"
    return Bundle.open(convert_directly(example, dest, matmul_precision="fast").dest)


@pytest.mark.parametrize("bits", [TF32, BF16])
def test_rounding_passes_only_on_a_device_that_is_known_to_round(fast, bits):
    assert judged(fast, rounds=bits, claims=bits).status == "passed"
    assert judged(fast, rounds=bits, claims=None).status == "failed"


def test_bound_is_three_times_what_that_rounding_does_to_the_source(fast, example):
    def rounded(array):
        mantissa, exponent = np.frexp(array.astype("float64"))
        return np.ldexp(np.round(mantissa * 2**8) / 2**8, exponent)

    stored, inputs, _ = stored_cases(fast)[0]
    exact = theirs = inputs["arg0"]
    for weight, bias in runpy.run_path(example.with_suffix(".py"))["LAYERS"]:
        exact = np.tanh(exact @ weight + bias)
        theirs = np.tanh(rounded(theirs) @ rounded(weight) + bias)
    norms = np.linalg.norm(exact, axis=1)
    noise = np.median(np.linalg.norm(theirs - exact, axis=1) / np.maximum(norms, np.median(norms)))
    report = judged(fast, rounds=BF16, claims=BF16)
    [bound] = (c.bound for c in report.comparisons if (c.case, c.value) == (stored.name, "out0"))
    assert bound == pytest.approx(3 * noise, rel=0.02) and bound > LOGIC_BOUND


def test_device_that_rounds_more_than_its_kind_does_fails(fast):
    assert judged(fast, rounds=BF16, claims=TF32).status == "failed"


def test_wrong_weight_is_not_taken_for_noise(fast, monkeypatch):
    real = Weights.read
    monkeypatch.setattr(Weights, "read", lambda self, a: real(self, a) * np.float32(1.01))
    assert judged(fast, rounds=TF32, claims=TF32).status == "failed"


def test_against_the_source_logic_is_still_held_to_the_f32_bound(
    fast, example, monkeypatch, in_this_process
):
    monkeypatch.setattr(OpenPlan, "loaded", device_for(fast, BF16, BF16))
    compared = validate_against(fast, str(example), Options()).comparisons
    assert {c.bound for c in compared if c.check == "logic"} == {LOGIC_BOUND}
    assert max(c.error for c in compared if c.check == "chain") > 3 * LOGIC_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("bits", [TF32, BF16])
def test_decoder_with_its_cache_is_judged_the_same_way(bits, tmp_path):
    source = tiny_checkpoint(tmp_path / "c")
    convert_directly(source, tmp_path / "b", seq_len=16, matmul_precision="fast")
    bundle = Bundle.open(tmp_path / "b")
    report = judged(bundle, rounds=bits, claims=bits)
    assert report.status == "passed" and any(c.function == "decode" for c in report.comparisons)
    assert judged(bundle, rounds=bits, claims=None).status == "failed"
