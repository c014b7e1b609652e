"""Generated positions and segments are such as a decoder is really given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.spec.options import Options
from hloflow.tasks.steps.validate.cases import sample_inputs
from tests import stacked
from tests.exports import read_model
from tests.pipeline import convert_directly

IDS = np.zeros((1, 12), np.int32)


def export(folder, base):
    """Its inputs' names say nothing, so only its ops can tell what they hold."""

    def model(params, a, b, c):
        angles = b[..., None] / base ** (jnp.arange(8) / 8)
        x = params["embed"][a]
        first, second = jnp.split(x, 2, -1)
        turned = first * jnp.cos(angles) - second * jnp.sin(angles)
        q = jnp.concatenate([turned, second * jnp.cos(angles) + first * jnp.sin(angles)], -1)
        visible = (c[:, :, None] == c[:, None]) & jnp.tri(a.shape[1], dtype=bool)
        return jax.nn.softmax(jnp.where(visible, q @ q.swapaxes(1, 2), -1e30)) @ x

    return stacked.write(folder, model, {"embed": stacked.weights()["embed"]}, IDS, IDS, IDS)


def test_positions_count_up_and_segments_are_long(tmp_path):
    source, checkpoint = export(tmp_path, 5e5)
    specs = read_model(source, checkpoint=checkpoint).functions["main"].inputs
    one, two = (sample_inputs(specs, Options(), case) for case in (0, 1))
    assert (one["b"].tolist(), one["c"].tolist()) == ([list(range(12))], [[1] * 12])
    assert two["b"].tolist() == [[*range(500, 508), *range(4)]]
    assert two["c"].tolist() == [[1] * 8 + [2] * 4]


@pytest.mark.slow
@pytest.mark.xdist_group("flows")
def test_wrong_rope_base_fails_against_the_source_with_no_inputs(tmp_path, hloflow):
    source, checkpoint = export(tmp_path / "right", 5e5)
    convert_directly(source, tmp_path / "bundle", checkpoint=checkpoint)
    check = "validate", tmp_path / "bundle", "--checkpoint", checkpoint, "--against"
    assert hloflow(*check, source).code == 0
    assert hloflow(*check, export(tmp_path / "wrong", 4e5)[0]).code == 3
