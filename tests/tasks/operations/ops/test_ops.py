import importlib.util
import shlex
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.ir import mlir
from hloflow.ir.partition import isolate
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla import load_on_cpu
from hloflow.tasks.operations.ops import numerics
from tests import exports, modules
from tests.pipeline import convert_directly

IREE = (
    "iree-compile {input} -o {output} --iree-input-type=stablehlo --iree-hal-target-device=local "
    "--iree-hal-local-target-device-backends=llvm-cpu"
)
STRUCTURE = {"func.func", "func.call", "func.return", "stablehlo.return"}
SHAPED = """
func.func @main(%x: tensor<2x3xf32>) -> tensor<6xf32> {
  %shape = stablehlo.constant dense<6> : tensor<1xi32>
  %a = stablehlo.dynamic_reshape %x, %shape : (tensor<2x3xf32>, tensor<1xi32>) -> tensor<6xf32>
  %b = stablehlo.sine %a : tensor<6xf32>
  %c = stablehlo.sine %b : tensor<6xf32>
  %d = stablehlo.cosine %c : tensor<6xf32>
  %e = stablehlo.tanh %d : tensor<6xf32>
  return %e : tensor<6xf32>
}
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(text):
    Path("m.mlir").write_text(text)
    return "m.mlir"


def names_in(data):
    with mlir.context():
        return {op.name for op in mlir.walk(mlir.parse(data).operation)} - STRUCTURE


def failures(done):
    return {op["name"]: op["status"] for op in done.json["ops"] if op["status"] != "ok"}


def test_ops_with_regions_and_several_results_run_on_their_real_inputs(hloflow):
    def function(x):
        y = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2,), (1,), "VALID")
        keys, values = jax.lax.sort((y, -y))
        return jax.lax.while_loop(lambda v: v < 9, lambda v: v + v + 1, jnp.abs(keys @ values))

    text = exports.text_of(function, modules.X)
    done = hloflow("ops", written(text), "--json")
    ops = {op["name"]: op for op in done.json["ops"]}
    assert (
        done.code == 0 and set(ops) == names_in(text.encode()) and not Path("failed-ops").exists()
    )
    for name in ("reduce_window", "sort", "while", "dot_general"):
        assert ops[f"stablehlo.{name}"]["variants"][0]["compared_on"] == "real inputs"


def test_shapes_stay_constant_and_equal_ops_are_counted(hloflow):
    convert_directly(written(SHAPED), "bundle", stages=3)
    for path in ("m.mlir", "bundle"):
        done = hloflow("ops", path, "--json")
        counts = {op["name"]: (op["count"], len(op["variants"])) for op in done.json["ops"]}
        assert done.code == 0 and counts["stablehlo.sine"] == (2, 1)


def test_one_unsupported_op_in_a_loop_is_exactly_one_failure(hloflow):
    lines = modules.UNUSED_CALLS.splitlines()
    text = "\n".join(line for line in lines if "custom_call" not in line or "@step" in line)
    done = hloflow("ops", written(text), "--json")
    (failed,) = (op for op in done.json["ops"] if op["status"] != "ok")
    assert (done.code, failed["name"], failed["count"]) == (5, "stablehlo.custom_call", 1)
    assert "step" in failed["variants"][0]["detail"]
    assert [path.resolve() for path in Path("failed-ops").iterdir()] == [Path(failed["module"])]
    assert names_in(Path(failed["module"]).read_bytes()) == {"stablehlo.custom_call"}


OUTSIDE = """
import os, sys, time
text = open(sys.argv[1]).read()
assert sys.argv[2] == "$(touch x); *"
if "cosine" in text: sys.exit("error: no cosine here")
if "stablehlo.sine" in text: os.abort()
if "tanh" in text: time.sleep(600)
"""


def test_outside_compiler_may_fail_crash_or_hang_and_sees_no_shell(hloflow):
    Path("their compiler.py").write_text(OUTSIDE)
    words = [sys.executable, "-SI", "their compiler.py", "{input}", "$(touch x); *"]
    done = hloflow(
        "ops", written(SHAPED), "--compiler", shlex.join(words), "--timeout", 4, "--json"
    )
    assert done.code == 5 and "no cosine here" in done.out and not Path("x").exists()
    assert failures(done) == {
        "stablehlo.cosine": "failed",
        "stablehlo.sine": "crashed",
        "stablehlo.tanh": "timeout",
    }
    (tanh,) = Path("failed-ops").glob("*tanh.mlir")
    x = np.arange(6, dtype="float32")
    np.testing.assert_allclose(
        load_on_cpu(tanh.read_bytes()).on_host([x])[0], np.tanh(x), rtol=1e-6
    )


def test_back_end_that_miscomputes_an_op_is_a_mismatch(tmp_path, monkeypatch):
    with mlir.context():
        variant = isolate.isolate(mlir.parse(SHAPED.encode())).variants[-1]
    assert "status" not in numerics.compare(variant, CPU, str(tmp_path / "a.npz"))
    monkeypatch.setattr(numerics, "_run", lambda variant, target, x: [np.tanh(x[0]) * 1.001])
    assert numerics.compare(variant, CPU, str(tmp_path / "a.npz"))["status"] == "mismatch"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--compiler", "cat"], "no {input}"),
        (["--compiler", "no-such-compiler {input}"], "isn't there"),
        (["--compiler", "cat '{input}"], "can't be split"),
        (["--compiler", "cat {input}", "--target", "cpu"], "only one"),
        (["--timeout", "0"], "--timeout"),
    ],
)
def test_bad_usage_is_one_clear_error(hloflow, example, words, cause):
    refused = hloflow("ops", example, *words)
    assert refused.code == 2 and cause in refused.err


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["xla", "iree"])
@pytest.mark.parametrize("name", ["nx_exla.mlir", "searchless_chess_9m.mlir.bc", "pt_bert.mlir.bc"])
def test_every_op_of_other_peoples_exports_is_covered(hloflow, name, compiler):
    if compiler == "iree" and not importlib.util.find_spec("iree"):
        pytest.skip("no IREE")
    source = exports.shared("exports") / name
    done = hloflow("ops", source, "--json", *(["--compiler", IREE] if compiler == "iree" else []))
    assert (done.code, failures(done)) == (0, {})
    assert {op["name"] for op in done.json["ops"]} == names_in(source.read_bytes())
