"""Split and pipelined bundles, on virtual CPU devices."""

import json
import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import zarr
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from hloflow.runtime import load, xla
from hloflow.runtime.runner import LoadedBundle
from hloflow.runtime.targets.target import CPU
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.storage.bundle.reader import Bundle
from tests.checkpoints import tiny_checkpoint
from tests.executables import collectives
from tests.pipeline import convert_directly, plan_for, tree

IDS = np.arange(3, 19)[None]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 16)).astype("float32")
BLOCKS = {
    f"block{n}": {
        "up": RNG.normal(0, 0.2, (16, 32)).astype("float32"),
        "down": RNG.normal(0, 0.2, (32, 16)).astype("float32"),
    }
    for n in range(4)
}
LAYOUTS = [
    pytest.param(devices, size, marks=[] if (devices, size) == (4, 2) else [pytest.mark.slow])
    for devices, size in [(4, 4), (4, 1), (4, 2), (8, 8), (8, 1), (8, 4)]
]


def mlp(blocks, x, hidden=lambda value: value):
    for block in blocks.values():
        x = x + hidden(jnp.tanh(x @ block["up"])) @ block["down"]
    return x


def stored_hlo(bundle, stage):
    loaded = load(bundle)
    program = loaded.manifest.functions[next(iter(loaded.manifest.functions))].stages[stage].program
    executable = loaded.executable(program).executable
    assert loaded.executables.in_use
    return executable.hlo_modules()[0].to_string()


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "mlp.mlir"
    path.write_text(jax.jit(lambda x: mlp(BLOCKS, x)).lower(X).as_text())
    return path


@pytest.fixture(scope="module")
def combined(llama, tmp_path_factory):
    dest = tmp_path_factory.mktemp("combined") / "bundle"
    convert_directly(llama, dest, seq_len=16, devices=4, tensor_parallel=2, store="zarr")
    return dest


@pytest.mark.parametrize(("devices", "size"), LAYOUTS)
def test_export_passes_validation_on_any_layout(devices, size, export, tmp_path):
    summary = convert_directly(export, tmp_path / "b", devices=devices, tensor_parallel=size)
    assert summary.validation.targets == {"cpu": "run and passed"}
    loaded = load(tmp_path / "b")
    (name,) = (spec.name for spec in loaded.manifest.functions["main"].inputs)
    (ours,) = loaded(**{name: X}).values()
    np.testing.assert_allclose(ours, mlp(BLOCKS, X), atol=1e-5)
    assert set(loaded.manifest.layout.placement.get("main", [0])) == set(range(devices // size))


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "size"), [(4, 4), (4, 1), (8, 8), (8, 1), (8, 4)])
def test_checkpoint_passes_validation_on_any_layout(devices, size, tmp_path):
    source = tiny_checkpoint(tmp_path / "m", num_attention_heads=8, num_key_value_heads=8, layers=6)
    options = {"seq_len": 16, "devices": devices, "tensor_parallel": size}
    summary = convert_directly(source, tmp_path / "b", **options)
    assert summary.validation.targets == {"cpu": "run and passed"}
    assert not summary.notes and not summary.warnings


def test_stored_layer_has_two_all_reduces_and_half_the_weights(combined, llama_bundle):
    assert collectives(stored_hlo(combined, 1)) == {"all-reduce": 2}
    split, whole = Bundle.open(combined).manifest, Bundle.open(llama_bundle).manifest
    layer = whole.functions["forward"].stages[1]
    weights = sum(whole.weights[a.name].nbytes for a in layer.arguments if a.kind == "weight")
    saved = whole.executables[1].memory.argument_bytes - split.executables[1].memory.argument_bytes
    assert saved == pytest.approx(weights / 2, rel=0.02)
    assert split.weights["model.layers.0.mlp.up_proj.weight"].split == (2, 1)
    assert split.weights["model.layers.0.mlp.down_proj.weight"].split == (1, 2)


def test_each_device_reads_only_its_chunks_and_only_once(combined, monkeypatch):
    loaded, read, original = load(combined), [], Bundle.read_into
    monkeypatch.setattr(Bundle, "read_into", lambda s, p, b: (read.append(p), original(s, p, b)))
    first, second = loaded(input_ids=IDS), loaded(input_ids=IDS)
    np.testing.assert_array_equal(first["logits"], second["logits"])
    assert len([path for path in read if "layers.2.mlp.down_proj" in path]) == 2
    operand = loaded.manifest.functions["forward"].stages[3].arguments[-1]
    whole = zarr.open_group(combined / "weights/weights.zarr", mode="r")[operand.name]
    shards = loaded.weight(operand).addressable_shards
    assert [shard.device.id for shard in shards] == [2, 3] and whole.chunks == (32, 24)
    np.testing.assert_array_equal(shards[1].data, whole[:, 24:])


def test_streamed_weights_give_what_resident_ones_do(combined):
    streamed = LoadedBundle(Bundle.open(combined), resident=False)
    resident = load(combined)(input_ids=IDS)["logits"]
    np.testing.assert_array_equal(streamed(input_ids=IDS)["logits"], resident)


def test_fresh_process_makes_its_own_devices_and_compiles_nothing(combined):
    script = (
        "import sys; from hloflow.cli.main import main; from hloflow.runtime import xla\n"
        "del xla.compile_and_load; sys.exit(main(['validate', sys.argv[1]]))"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    environment["JAX_PLATFORMS"] = "cpu"
    done = subprocess.run(
        [sys.executable, "-c", script, combined], capture_output=True, text=True, env=environment
    )
    assert (done.returncode, re.sub("(?m)^validate: .*\n", "", done.stderr)) == (
        0,
        "",
    ) and "6 stored ones ran" in done.stdout


def test_bundle_as_a_source_keeps_its_layout(combined, tmp_path):
    convert_directly(combined, tmp_path / "b", store="safetensors")
    old, new = Bundle.open(combined).manifest, Bundle.open(tmp_path / "b").manifest
    assert new.layout == old.layout
    assert tree(tmp_path / "b", "programs") == tree(combined, "programs")
    assert all(new.weights[n].split == weight.split for n, weight in old.weights.items())
    with pytest.raises(InputError, match="already split over 2 devices"):
        plan_for(combined, tensor_parallel=4)

    (file,) = (tmp_path / "b/weights").glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[new.weights["lm_head.weight"].offset] ^= 1
    file.write_bytes(data)
    with pytest.raises(IntegrityError, match="lm_head"):
        load(tmp_path / "b")(input_ids=IDS)


def test_bundle_on_one_device_says_nothing_of_layouts(llama_bundle):
    manifest = json.loads((llama_bundle / "manifest.json").read_text())
    assert not {"layout", "gpus"} & manifest.keys()
    assert not any("split" in weight for weight in manifest["weights"].values())


def test_heads_that_do_not_divide_stay_whole_or_are_refused_with_the_values_that_work(llama):
    plan = plan_for(llama, seq_len=16, tensor_parallel=4)
    attention = {n.split(".")[-2] for n in plan.splits if n.startswith("model.layers.0.self_attn")}
    assert attention == {"q_proj", "o_proj"}
    assert re.search(r"k_proj.*split all of them: 2\.", plan.notes[0])
    for name in ("forward", "decode"):
        layer = plan.programs.portable[plan.programs.functions[name].stages[1].program]
        assert collectives(xla.optimised_hlo(layer, CPU)) == {"all-reduce": 2}
    with pytest.raises(InputError, match=r"These values work: 2\."):
        plan_for(llama, seq_len=16, tensor_parallel=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "config", "gathers"),
    [
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48}, 0),
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}, 0),
        ("bert", {}, 0),
        ("gpt2", {}, 1),
        ("phi3", {}, 2),
        ("mixtral", {"intermediate_size": 96}, 0),
    ],
)
def test_other_architectures_validate_with_two_all_reduces(architecture, config, gathers, tmp_path):
    source = tiny_checkpoint(tmp_path / "m", architecture, layers=2, **config)
    convert_directly(source, tmp_path / "b", seq_len=16, batch=2, tensor_parallel=4)
    expected = {"all-reduce": 2, **({"all-gather": gathers} if gathers else {})}
    assert collectives(stored_hlo(tmp_path / "b", 1)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 6, "tensor_parallel": 4}, "isn't a multiple of --tensor-parallel 4"),
        ({"devices": 4, "stages": 2}, "needs at least 4 stages, and the model has 2"),
        ({"tensor_parallel": 2, "min_lift_bytes": 1 << 20}, "no weight to split"),
    ],
)
def test_impossible_layout_is_explained(options, message, export):
    with pytest.raises(InputError, match=message):
        plan_for(export, **options)


def annotated_export(folder, manual):
    """Weights as arguments on a 2x2 mesh, with the batch split too."""
    mesh = AbstractMesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)

    def on(array, *axes):
        sharding = NamedSharding(mesh, P(*axes))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    def hidden(value):
        spec = P("data", "model")
        if manual:
            return jax.shard_map(jnp.abs, mesh=mesh, in_specs=spec, out_specs=spec)(value)
        return jax.lax.with_sharding_constraint(jnp.abs(value), NamedSharding(mesh, spec))

    specs = {
        name: {"up": on(block["up"], None, "model"), "down": on(block["down"], "model")}
        for name, block in BLOCKS.items()
    }
    function = jax.jit(lambda blocks, x: mlp(blocks, x, hidden))
    exported = jax.export.export(function, platforms=["cpu"])(specs, on(X, "data"))
    (folder / "m").write_bytes(exported.serialize())
    flat = {f"{name}.{key}": w for name, block in BLOCKS.items() for key, w in block.items()}
    safetensors.numpy.save_file(flat, folder / "w.safetensors")
    return folder / "m", folder / "w.safetensors"


@pytest.mark.parametrize("manual", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export_keeps_its_own_mesh_and_shardings(manual, tmp_path):
    source, weights = annotated_export(tmp_path, manual)
    convert_directly(source, tmp_path / "b", checkpoint=weights, store="zarr", devices=8)
    loaded = load(tmp_path / "b")
    assert (loaded.manifest.layout.tensor_parallel, loaded.manifest.layout.groups) == (4, 2)
    assert {w.split for w in loaded.manifest.weights.values()} == {(1, 2), (2, 1)}
    np.testing.assert_allclose(loaded(x=X)["out0"], mlp(BLOCKS, X, jnp.abs), atol=1e-5)
    with pytest.raises(InputError, match="isn't a multiple of 4"):
        plan_for(source, checkpoint=weights, devices=2)


def test_constant_that_an_export_constrains_is_stored_split(tmp_path):
    columns = NamedSharding(AbstractMesh((4,), ("tp",), (AxisType.Auto,)), P(None, "tp"))
    up = BLOCKS["block0"]["up"]
    function = jax.jit(lambda x: x @ jax.lax.with_sharding_constraint(up, columns))
    (tmp_path / "m").write_bytes(jax.export.export(function, platforms=["cpu"])(X).serialize())
    convert_directly(tmp_path / "m", tmp_path / "b")
    assert [w.split for w in Bundle.open(tmp_path / "b").manifest.weights.values()] == [(1, 4)]


def test_gspmd_annotations_are_honoured_too(tmp_path):
    (tmp_path / "m").write_text("""
    func.func @main(%x: tensor<4x16xf32> loc("x"),
        %up: tensor<16x32xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"} loc("up"))
        -> tensor<4x32xf32> {
      %0 = stablehlo.dot %x, %up : (tensor<4x16xf32>, tensor<16x32xf32>) -> tensor<4x32xf32>
      return %0 : tensor<4x32xf32>
    }""")
    safetensors.numpy.save_file({"up": BLOCKS["block0"]["up"]}, tmp_path / "w.safetensors")
    convert_directly(tmp_path / "m", tmp_path / "b", checkpoint=tmp_path / "w.safetensors")
    assert math.prod(Bundle.open(tmp_path / "b").manifest.weights["up"].split) == 4
    assert collectives(stored_hlo(tmp_path / "b", 0)) == {"all-reduce": 1}
