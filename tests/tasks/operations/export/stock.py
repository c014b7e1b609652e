"""Exporting a bundle, and running the export with its own framework."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest


def needs(package):
    absent = importlib.util.find_spec(package) is None
    return lambda test: pytest.mark.slow(pytest.mark.skipif(absent, reason=f"no {package}")(test))


def stock(script, dest, tmp_path, **inputs):
    """What a script saves as `outputs`, in a process that can't import hloflow."""
    np.savez(tmp_path / "in.npz", **inputs)
    whole = (
        "import sys; sys.modules['hloflow'] = None; import numpy as np\n"
        "dest, inputs = sys.argv[1], dict(np.load('in.npz'))\n"
        f"{script}\n"
        "np.savez('out.npz', **{k: np.asarray(v).astype('float64') for k, v in outputs.items()})"
    )
    subprocess.run([sys.executable, "-c", whole, str(dest)], cwd=tmp_path, check=True)
    return dict(np.load(tmp_path / "out.npz"))


TENSORFLOW = """
import tensorflow as tf
model = tf.saved_model.load(dest)
outputs = model.signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})
"""


def exported(hloflow, bundle, dest, to):
    done = hloflow("export", bundle, dest, "--to", to, "--json")
    assert done.code == 0 and done.json["validation"] == "passed", done.err
    return done.json
