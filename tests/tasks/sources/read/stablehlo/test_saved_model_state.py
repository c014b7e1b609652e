"""SavedModels that write their variables, or hold some that the signature doesn't take."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from tests.pipeline import convert_directly

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="no tensorflow"),
]

SAVE = """
import os; os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy as np, tensorflow as tf
from jax.experimental import jax2tf
from keras import layers

x = np.random.default_rng(0).normal(2, 3, size=(4, 8)).astype("float32")
inner = [layers.Dense(16), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5)]
model = keras.Sequential([keras.Input((8,), name="x"), *inner, layers.Dense(3)])
model.compile("adam", "mse")
model.fit(x, x[:, :3], epochs=2, verbose=0)
model.export("keras")
np.savez("keras.npz", x=x, y=model(x))

def save(name, **functions):
    spec = tf.TensorSpec((4, 8), name="x")
    traced = {key: tf.function(f, autograph=False) for key, f in functions.items()}
    made = {key: f.get_concrete_function(spec) for key, f in traced.items()}
    tf.saved_model.save(module, name, signatures=made)

module = tf.Module()
module.body, module.head = tf.Variable(x, name="body"), tf.Variable(x + 1, name="head")
times = jax2tf.convert(lambda w, x: w * x)

def remembering(x):
    y, new = jax2tf.convert(lambda w, past, x: (w * x + past, x))(module.body, module.head, x)
    module.head.assign(new)
    return y

save("stateful", serving_default=remembering)
save("headless", serving_default=lambda x: times(module.body, x))
save("two", serving_default=lambda x: times(module.body, x), other=lambda x: times(module.head, x))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    subprocess.run([sys.executable, "-c", SAVE], cwd=folder, check=True)
    return folder


def test_keras_export_with_batch_norm_and_dropout_gives_what_keras_does(saved, tmp_path):
    convert_directly(saved / "keras", tmp_path / "b", input_shape=["x=4x8"])
    with np.load(saved / "keras.npz") as keras:
        [ours] = load(tmp_path / "b")(x=keras["x"]).values()
        np.testing.assert_allclose(ours, keras["y"], atol=1e-5)


def test_variable_that_a_call_changes_is_refused_by_name(saved, tmp_path):
    with pytest.raises(InputError, match="changes its variables head"):
        convert_directly(saved / "stateful", tmp_path / "b")


def test_variable_that_no_signature_takes_is_refused_until_it_is_named(saved, tmp_path):
    with pytest.raises(InputError, match=r"(?s)doesn't use: head.*--leave-out head"):
        convert_directly(saved / "headless", tmp_path / "b")
    assert convert_directly(saved / "headless", tmp_path / "b", leave_out=["head"]).weights == 1
    assert convert_directly(saved / "two", tmp_path / "two").weights == 2
    assert convert_directly(saved / "two", tmp_path / "one", entry="other").weights == 1
