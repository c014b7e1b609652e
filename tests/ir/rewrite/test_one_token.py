import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.ir import mlir
from hloflow.ir.rewrite import cache_writes, few_tokens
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


@pytest.mark.parametrize(("rows", "turned"), [((2, 5), True), ((64,), True), ((5, 13), False)])
def test_a_few_tokens_times_an_f32_weight_are_right(rows, turned):
    x, weight = normal(*rows, 256), normal(300, 256)
    program = program_of(lambda x, w: jnp.einsum("...i,oi->...o", x, w), x, weight)
    with mlir.parsed(program) as module:
        few_tokens.speed_up(module, "cpu")
        assert ("optimization_barrier" in str(module)) == turned
    built = xla.build_ahead(program, CPU)
    [ours] = xla.load_executable(built.raw, CPU, xla.devices_of(CPU)[:1]).on_host([x, weight])
    np.testing.assert_allclose(ours, x.astype("f8") @ weight.astype("f8").T, atol=1e-4)


@pytest.mark.parametrize("width", [576, 1536, 2048])
def test_two_weights_times_one_token_are_right_and_need_no_f32_copy(width):
    x, (gate, up) = normal(1, 1, width, dtype="bfloat16"), normal(2, 300, width, dtype="bfloat16")

    def times(x, w):
        return jax.lax.dot_general(x, w, (([2], [1]), ([], [])), preferred_element_type="float32")

    built = xla.build_ahead(program_of(lambda x, a, b: times(x, a) - times(x, b), x, gate, up), CPU)
    [ours] = xla.load_executable(built.raw, CPU, xla.devices_of(CPU)[:1]).on_host([x, gate, up])
    np.testing.assert_allclose(ours, x.astype("f8") @ (gate.astype("f8") - up).T, atol=3e-4)
    assert built.memory.temporary_bytes < gate.nbytes


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], [0, 1]])
def test_each_rows_token_is_written_to_its_own_slot(order):
    """Only the first order is rewritten as one choice. A slot past the end is the last one."""
    cache, new = normal(3, 2, 9, 4, dtype="bfloat16"), normal(3, 2, 1, 4, dtype="bfloat16") + 9
    slots, new = np.array([4, 0, 20], "i4"), new.astype(cache.dtype)

    def write(cache, new, slots):
        for row in order:
            at = row, 0, slots[row], 0
            own = new[row : row + 1]
            cache = jax.lax.dynamic_update_slice(cache, own, at, allow_negative_indices=False)
        return cache

    program = program_of(write, cache, new, slots)
    with mlir.parsed(program) as module:
        cache_writes.speed_up(mlir.main(module))
        assert ("dynamic_update_slice" not in str(module)) == (order == [0, 1, 2])
    [ours] = xla.load_on_cpu(program, stock=False).on_host([cache, new, slots])
    for row in order:
        cache[row, :, min(slots[row], 8)] = new[row, :, 0]
    np.testing.assert_array_equal(ours, cache)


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
