import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.ir import mlir
from hloflow.runtime import load
from hloflow.runtime.xla import load_on_cpu
from tests import exports, modules
from tests.pipeline import convert_directly


def op_names(path):
    with mlir.context():
        module = mlir.parse(path.read_bytes())
        return [op.name for op in mlir.walk(module.operation)]


def test_optimised_module_is_smaller_pure_and_gives_the_same(
    hloflow, transformer, logits, tmp_path
):
    plain, optimised = tmp_path / "plain.mlir", tmp_path / "optimised.mlir"
    assert hloflow("export", transformer, plain, "--to", "stablehlo").code == 0
    done = hloflow("export", transformer, optimised, "--to", "stablehlo", "--optimize")
    before, after = map(int, re.search(r"(\d+) before, (\d+) after", done.out).groups())
    names = op_names(optimised)
    assert after < before and len(names) < len(op_names(plain))
    assert {name.partition(".")[0] for name in names} == {"stablehlo", "func"}
    assert not re.search(r"custom_call|reduce_window|mhlo|layout|elided", optimised.read_text())
    for path in (plain, optimised):
        (ours,) = load_on_cpu(path.read_bytes()).on_host([exports.IDS])
        np.testing.assert_allclose(ours, logits, atol=1e-4)


def test_weights_as_arguments_bind_again_by_name_at_an_old_version(
    hloflow, transformer, logits, tmp_path
):
    path = tmp_path / "m.mlirbc"
    flags = "--weights", "arguments", "--stablehlo-version", "1.0.0"
    assert hloflow("export", transformer, path, "--to", "stablehlo", *flags).code == 0
    assert b"StableHLO_v1.0.0" in path.read_bytes()[:64] and path.stat().st_size < 20_000
    convert_directly(path, tmp_path / "b", checkpoint=transformer / "weights")
    np.testing.assert_allclose(load(tmp_path / "b")(ids=exports.IDS)["logits"], logits, atol=1e-4)


@pytest.mark.parametrize("expand", [False, True])
def test_composites_and_control_flow_survive_optimising(hloflow, bundle_of, tmp_path, expand):
    def function(x):
        gelu = jax.lax.composite(jax.nn.gelu, name="my.gelu")
        y = jax.lax.while_loop(lambda v: v.sum() < 500, lambda v: gelu(v) * 2 + 1, jnp.abs(x))
        y = jax.lax.cond(x[0, 0] > 0, jnp.sort, jax.scipy.special.erf, y)
        return *jax.lax.top_k(y + x, 2), jnp.argmax(x, 1)

    x, path = np.linspace(1, -1, 80, dtype="float32").reshape(2, 40), tmp_path / "m.mlir"
    flags = ["--optimize", *["--expand-composites"] * expand]
    bundle = bundle_of(exports.text_of(function, x))
    done = hloflow("export", bundle, path, "--to", "stablehlo", *flags)
    assert done.code == 0, done.err
    assert ('composite "my.gelu"' in path.read_text()) != expand
    assert {name.partition(".")[0] for name in op_names(path)} == {"stablehlo", "func"}
    for ours, theirs in zip(load_on_cpu(path.read_bytes()).on_host([x]), function(x), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_optimising_keeps_every_effect_in_its_place(hloflow, bundle_of, tmp_path):
    path, calls = tmp_path / "m.mlir", []
    bundle = bundle_of(modules.UNUSED_CALLS, stages=3)
    done = hloflow("export", bundle, path, "--to", "stablehlo", "--optimize")
    assert done.code == 0 and "host calls" in done.out, done.err
    convert_directly(path, tmp_path / "again")
    callbacks = modules.recording(calls, "log", "inner", "step", returns=0)
    load(tmp_path / "again", callbacks=callbacks)(arg0=modules.X)
    modules.assert_calls(calls, modules.UNUSED_CALLS_MADE)


def test_transfers_are_exported_as_they_were_written(hloflow, bundle_of, tmp_path):
    path, bundle = tmp_path / "m.mlirbc", bundle_of(modules.TRANSFERS, no_validate=True)
    done = hloflow("export", bundle, path, "--to", "stablehlo", "--optimize", "--json")
    assert done.code == 0 and "no reference values" in done.json["checked"], done.err
    transfers = [name[-4:] for name in op_names(path) if name.endswith(("send", "recv"))]
    assert transfers == ["send", "recv", "send"]


@pytest.mark.slow
def test_split_bundle_exports_for_one_device(hloflow, llama, tmp_path):
    convert_directly(llama, tmp_path / "b", seq_len=16, tensor_parallel=2)
    path = tmp_path / "m.mlir"
    done = hloflow("export", tmp_path / "b", path, "--to", "stablehlo", "--optimize", "--json")
    assert done.code == 0 and done.json["validation"] == "passed", done.err
    assert "sdy" not in path.read_text()


@pytest.mark.slow
def test_iree_gives_the_same_for_the_optimised_module(hloflow, transformer, logits, tmp_path):
    compiler, runtime = map(pytest.importorskip, ("iree.compiler", "iree.runtime"))
    path = tmp_path / "m.mlir"
    assert hloflow("export", transformer, path, "--to", "stablehlo", "--optimize").code == 0
    built = compiler.compile_file(str(path), target_backends=["llvm-cpu"], input_type="stablehlo")
    module = runtime.load_vm_flatbuffer(built, driver="local-sync")
    np.testing.assert_allclose(module.main(exports.IDS).to_host(), logits, atol=1e-4)
