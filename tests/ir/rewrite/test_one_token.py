import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU
from tests.ir.rewrite.programs import normal, program_of


def test_token_times_bf16_weight_is_right_and_copies_no_weight():
    x, weight = normal(1, 1, 512, dtype="bfloat16"), normal(384, 512, dtype="bfloat16")
    numbers = (([2], [1]), ([], []))
    program = program_of(
        lambda x, w: jax.lax.dot_general(x, w, numbers, preferred_element_type="float32"), x, weight
    )
    built = xla.build_ahead(program, CPU)
    raw, memory = built.raw, built.memory
    [ours] = xla.load_executable(raw, CPU, xla.devices_of(CPU)[:1]).on_host([x, weight])
    np.testing.assert_allclose(ours, x.astype("f8") @ weight.astype("f8").T, atol=1e-4)
    assert memory.temporary_bytes < weight.nbytes / 10


@pytest.mark.parametrize("axis", [1, 2])
def test_shared_keys_are_not_copied_for_each_head(axis):
    """Repeated along the other axis, heads pair up otherwise, and the program is left alone."""
    query, keys = normal(2, 6, 1, 16), normal(2, 2, 512, 16)

    def attend(library, query, keys):
        shape = (2, 2, 3, 512, 16) if axis == 2 else (2, 3, 2, 512, 16)
        each = library.broadcast_to(library.expand_dims(keys, axis), shape).reshape(2, 6, 512, 16)
        product = np.matmul if library is np else batched
        return product(product(query, each.transpose(0, 1, 3, 2)), each)

    def batched(a, b):
        return jax.lax.dot_general(a, b, (([3], [2]), ([0, 1], [0, 1])))

    built = xla.build_ahead(program_of(lambda *a: attend(jnp, *a), query, keys), CPU)
    raw, memory = built.raw, built.memory
    [ours] = xla.load_executable(raw, CPU, xla.devices_of(CPU)[:1]).on_host([query, keys])
    np.testing.assert_allclose(ours, attend(np, query, keys), atol=2e-3)
    assert (memory.temporary_bytes < keys.nbytes) == (axis == 2)
