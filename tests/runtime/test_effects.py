"""Side effects, from a source through lifting and cutting to the user's callbacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from tests import exports, modules
from tests.modules import X, assert_calls, recording
from tests.pipeline import convert_directly

R = np.array([10, 20, 30, 40], "float32")


def bundle_of(text, folder, **options):
    (folder / "m.mlir").write_text(text)
    assert (
        convert_directly(folder / "m.mlir", folder / "b", **options).validation.status == "passed"
    )
    return folder / "b"


@pytest.fixture(scope="module")
def transfers(tmp_path_factory):
    return bundle_of(modules.TRANSFERS, tmp_path_factory.mktemp("transfers"), stages=50)


@pytest.mark.parametrize("executables", [True, False])
def test_transfers_in_different_stages_happen_once_in_order(transfers, executables):
    calls = []
    callbacks = recording(calls, 1, "send:3") | recording(calls, 2, returns=R)
    loaded = load(transfers, callbacks=callbacks, executables=executables)
    listed = loaded.manifest.effects
    assert [effect.name for effect in listed] == ["send:1", "recv:2", "send:3"]
    assert len({effect.stage for effect in listed}) == 3
    np.testing.assert_allclose(loaded(arg0=X)["out0"], (2 * X + R) ** 2)
    assert_calls(calls, [(1, 2 * X), (2,), ("send:3", -(2 * X + R))])
    assert bool(loaded.executables.in_use) == executables


def test_missing_callback_is_named_before_any_effect_happens(transfers):
    calls = []
    with pytest.raises(InputError, match=r"no callback for send:3\(float32\[4\]\)"):
        load(transfers, callbacks=recording(calls, 1, 2, returns=R))(arg0=X)
    assert not calls


@pytest.mark.parametrize("wrong", [R[:3], None, (R, R), "text", R + 1j])
def test_result_of_the_wrong_type_is_refused_and_stops_later_effects(transfers, wrong):
    calls = []
    with pytest.raises(InputError, match="the callback for recv:2"):
        load(transfers, callbacks=recording(calls, 1, 2, 3, returns=wrong))(arg0=X)
    assert [call[0] for call in calls] == [1, 2]


def test_callback_raises_its_own_exception_and_the_bundle_runs_again(transfers):
    answers = [R]
    loaded = load(transfers, callbacks={1: len, 2: answers.pop, 3: len})
    loaded(arg0=X)
    with pytest.raises(IndexError):
        loaded(arg0=X)
    answers.append(0 * R)
    np.testing.assert_allclose(loaded(arg0=X)["out0"], 4 * X**2)


@pytest.mark.parametrize("stages", [1, 50])
def test_unused_and_equal_calls_are_neither_dropped_merged_nor_reordered(stages, tmp_path):
    calls, bundle = [], bundle_of(modules.UNUSED_CALLS, tmp_path, stages=stages)
    callbacks = recording(calls, "log", "inner", "step", returns=0)
    np.testing.assert_allclose(load(bundle, callbacks=callbacks)(arg0=X)["out0"], -X)
    assert_calls(calls, modules.UNUSED_CALLS_MADE)


def test_jax_callbacks_run_as_in_jax_even_in_an_unrolled_scan(tmp_path):
    stack = np.random.default_rng(0).standard_normal((3, 8, 8), "float32")
    x, theirs, ours = np.ones((2, 8), "float32"), [], []

    def halving(calls, name):
        return lambda h: (calls.append((name, np.array(h))), np.asarray(h) / 2)[1]

    def model(x):
        def layer(h, w):
            h = jnp.tanh(h @ w)
            io_callback(halving(theirs, 0), h.T, h.T, ordered=True)
            return h, None

        h = jax.lax.scan(layer, x, stack)[0]
        return io_callback(halving(theirs, 1), h, h, ordered=True) + 1

    wanted = np.asarray(jax.jit(model)(x))
    bundle = bundle_of(exports.text_of(model, x), tmp_path)
    loaded = load(bundle, callbacks={"callback0": halving(ours, 0), 1: halving(ours, 1)})
    assert len({effect.stage for effect in loaded.manifest.effects}) > 1
    np.testing.assert_allclose(loaded(x=x)["out0"], wanted, rtol=1e-5)
    assert [name for name, _ in ours] == [name for name, _ in theirs] == [0, 0, 0, 1]
    for (_, a), (_, b) in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_infeed_and_outfeed_keep_their_types_with_no_results_at_all(tmp_path):
    text = """func.func @main() {
      %t = stablehlo.create_token : !stablehlo.token
      %in:3 = "stablehlo.infeed"(%t)
          : (!stablehlo.token) -> (tensor<2xi64>, tensor<bf16>, !stablehlo.token)
      %twice = stablehlo.add %in#0, %in#0 : tensor<2xi64>
      %done = "stablehlo.outfeed"(%twice, %in#1, %in#2)
          : (tensor<2xi64>, tensor<bf16>, !stablehlo.token) -> !stablehlo.token
      return
    }"""
    calls = []
    callbacks = {"infeed": lambda: ([1, 2**40], 1.5), **recording(calls, "outfeed")}
    assert load(bundle_of(text, tmp_path), callbacks=callbacks)() == {}
    ((_, integers, half),) = calls
    assert (integers.tolist(), half.dtype.name, float(half)) == ([2, 2**41], "bfloat16", 1.5)
