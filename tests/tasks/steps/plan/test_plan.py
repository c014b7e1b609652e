import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloflow.runtime import load
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.spec.sizes import MIB
from hloflow.storage.bundle.shards import pack
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.tensors.lazy import AbsentTensor
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, plan_for


@given(st.dictionaries(st.text(max_size=20), st.integers(0, 30_000)), st.integers(1, 60_000))
def test_shards_keep_order_and_their_files_stay_within_the_limit(sizes, limit):
    weights = {name: AbsentTensor("uint8", (size,)) for name, size in sizes.items()}
    groups = pack(weights, limit)
    assert [name for group in groups for name in group] == list(weights)
    for group in groups:
        size = len(encode_header(group)) + sum(tensor.nbytes for tensor in group.values())
        assert size <= limit or len(group) == 1


@given(st.lists(st.integers(1, 5), max_size=8), st.integers(1, 60_000))
def test_a_stack_stays_in_one_shard(counts, limit):
    stacks = [[f"{n}.{row}" for row in range(count)] for n, count in enumerate(counts)]
    weights = {name: AbsentTensor("uint8", (9_000,)) for stack in stacks for name in stack}
    groups = pack(weights, limit, stacks)
    assert [name for group in groups for name in group] == list(weights)
    assert all(any(group.keys() >= set(stack) for group in groups) for stack in stacks)


def test_a_deeper_model_has_the_very_same_programs_to_compile(llama, tmp_path):
    deeper = tiny_checkpoint(tmp_path, dtype="bfloat16", layers=5)
    ours, theirs = (plan_for(source, seq_len=16).programs.portable for source in (llama, deeper))
    assert ours == theirs


def test_layers_are_stages_that_share_one_program(llama):
    stages = plan_for(llama, seq_len=16).programs.functions["forward"].stages
    assert [stage.name for stage in stages[1:4]] == [f"model.layers.{n}" for n in range(3)]
    assert len({stage.program for stage in stages[1:4]}) == 1


@pytest.mark.parametrize("count", [1, 2, 8])
def test_any_number_of_stages_validates(count, llama, tmp_path):
    options = {"seq_len": 16, "stages": count, "forward_only": True}
    assert convert_directly(llama, tmp_path / "b", **options).stages == count


def test_job_over_the_memory_limit_is_refused_with_the_numbers(llama):
    projection = plan_for(llama, seq_len=16).projection
    projection.require_memory(projection.worker_bytes)
    with pytest.raises(
        DoesNotFitError, match=r"(?s)needs .* a worker has 200\.0 MiB.*--memory-limit"
    ):
        projection.require_memory(200 * MIB)


def test_dynamic_shapes_are_fixed_or_kept_but_never_compiled(tmp_path):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), "float32")
    weight = np.arange(32, dtype="float32").reshape(4, 8)
    (tmp_path / "m").write_bytes(
        jax.export.export(jax.jit(lambda x: x @ weight + 1))(shape).serialize()
    )
    with pytest.raises(InputError, match="--input-shape x=2x4"):
        convert_directly(tmp_path / "m", tmp_path / "b")
    convert_directly(tmp_path / "m", tmp_path / "kept", target="none", no_validate=True)
    assert load(tmp_path / "kept").manifest.functions["main"].inputs[0].shape == (None, 4)
    convert_directly(tmp_path / "m", tmp_path / "b", input_shape="x=3x4")
    np.testing.assert_array_equal(
        load(tmp_path / "b")(x=np.ones((3, 4)))["out0"], np.ones((3, 4)) @ weight + 1
    )


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_export_is_cast_and_still_validates(dtype, example, tmp_path):
    summary = convert_directly(example, tmp_path / "b", dtype=dtype)
    assert summary.weight_bytes == 3 * (16 * 16 + 16) * 2
