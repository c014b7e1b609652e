"""Exports for TensorFlow, Orbax and Core ML, read by those libraries with no hloflow."""

import importlib.util

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from hloflow.runtime import load
from tests import exports, modules
from tests.pipeline import convert_directly
from tests.tasks.operations.export.stock import TENSORFLOW, exported, needs, stock

ORBAX = """
import jax, orbax.checkpoint as ocp
weights = ocp.StandardCheckpointer().restore(dest)
program = jax.export.deserialize(bytearray(open(f"{dest}/program.jaxexport", "rb").read()))
outputs = program.call(weights, **inputs)
"""


def awkward(x):
    """Weights and names that the formats don't take as they are."""
    random = np.random.default_rng(0)
    nibbles = random.integers(-8, 8, (8, 16)).astype(ml_dtypes.int4)
    eighths = random.standard_normal((16, 8)).astype(ml_dtypes.float8_e4m3fn)
    with jax.named_scope("block[0]/dense"):
        y = x["a b"] @ jnp.asarray(nibbles).astype("float32")
        y = y @ jnp.asarray(eighths).astype("float32")
    return {"the sum": y.sum(), "y": y, "again": y, "positive": y > 0}


AWKWARD = {"a b": np.ones((2, 8), "float32")}


def test_stock_orbax_and_jax_run_the_export(hloflow, transformer, logits, tmp_path):
    exported(hloflow, transformer, tmp_path / "o", "orbax")
    ours = stock(ORBAX, tmp_path / "o", tmp_path, ids=exports.IDS)
    np.testing.assert_allclose(ours["logits"], logits, atol=1e-4)


@pytest.mark.parametrize(
    "to", ["orbax", *(pytest.param(to, marks=pytest.mark.slow) for to in ("savedmodel", "coreml"))]
)
def test_small_types_and_odd_names_are_exported(hloflow, bundle_of, tmp_path, to):
    if not importlib.util.find_spec(
        {"savedmodel": "tensorflow", "coreml": "coremltools"}.get(to, to)
    ):
        pytest.skip(f"no extra for {to}")
    bundle = bundle_of(exports.text_of(awkward, AWKWARD))
    assert "int4" in " ".join(exported(hloflow, bundle, tmp_path / "m.mlpackage", to)["notes"])


def test_orbax_refuses_effects_by_name(hloflow, bundle_of, tmp_path):
    refused = hloflow("export", bundle_of(modules.TRANSFERS), tmp_path / "o", "--to", "orbax")
    assert refused.code == 2 and "send:1, recv:2, send:3" in refused.err
    assert not (tmp_path / "o").exists()


@needs("tensorflow")
def test_stock_tensorflow_runs_it_and_it_converts_back(hloflow, llama_bundle, tmp_path):
    exported(hloflow, llama_bundle, tmp_path / "s", "savedmodel")
    first = load(llama_bundle)
    inputs = {
        spec.name: np.full(spec.shape, spec.fill or 7, spec.dtype)
        for spec in first.manifest.functions["forward"].inputs
    }
    inputs["input_ids"] += np.arange(16, dtype=inputs["input_ids"].dtype)
    wanted = first(**inputs)["logits"].astype("float32")
    ours = stock(TENSORFLOW, tmp_path / "s", tmp_path, **inputs)
    np.testing.assert_allclose(ours["logits"], wanted, atol=0.1)  # bf16, fused otherwise.
    convert_directly(tmp_path / "s", tmp_path / "back")
    second = load(tmp_path / "back")
    assert second.manifest.weights_digest == first.manifest.weights_digest
    np.testing.assert_allclose(second(**inputs)["logits"].astype("float32"), wanted, atol=0.1)


STATEFUL = """
import tensorflow as tf
model = tf.saved_model.load(dest)
serve = model.signatures["serving_default"]
unused = tf.function(lambda x: (serve(arg0=x), x)[1], jit_compile=True)
hlo = unused.experimental_get_compiler_ir(tf.constant(inputs["x"]))(stage="hlo")
outputs = {"calls": hlo.count("custom_call_has_side_effect=true")}
"""


@needs("tensorflow")
def test_tensorflow_keeps_the_effects_of_a_call_that_nothing_uses(hloflow, bundle_of, tmp_path):
    exported(hloflow, bundle_of(modules.UNUSED_CALLS), tmp_path / "s", "savedmodel")
    assert stock(STATEFUL, tmp_path / "s", tmp_path, x=modules.X)["calls"] == 5


@needs("tensorflow")
def test_saved_model_refuses_python_callbacks(hloflow, bundle_of, tmp_path):
    text = exports.text_of(lambda x: jax.pure_callback(np.sin, x, x), modules.X)
    refused = hloflow("export", bundle_of(text), tmp_path / "s", "--to", "savedmodel")
    assert refused.code == 2 and "callback0" in refused.err


def package(path):
    from hloflow.tasks.operations.export import coreml_replay

    main = coreml_replay.read_back(str(path))
    assert not any("custom" in op.op_type for op in main.operations)
    return lambda **inputs: coreml_replay.replay(main, inputs)


@needs("coremltools")
def test_nx_module_becomes_a_package_and_its_narrowing_is_stated(hloflow, bundle_of, tmp_path):
    bundle = bundle_of((exports.shared("exports") / "nx_exla.mlir").read_text())
    made = exported(hloflow, bundle, tmp_path / "nx.mlpackage", "coreml")
    assert "int64 to int32" in " ".join(made["notes"])
    ours = package(tmp_path / "nx.mlpackage")(arg0=np.array([3, -4]), arg1=np.array([5, 6]))
    assert ours["out0"].tolist() == [13, -34]


@needs("coremltools")
def test_transformers_become_packages(hloflow, transformer, llama_bundle, logits, tmp_path):
    exported(hloflow, llama_bundle, tmp_path / "llama.mlpackage", "coreml")
    exported(hloflow, transformer, tmp_path / "t.mlpackage", "coreml")
    ours = package(tmp_path / "t.mlpackage")(ids=exports.IDS)
    np.testing.assert_allclose(ours["logits"], logits, atol=1e-4)


@needs("coremltools")
def test_convolutions_pools_and_loops_are_replayed(hloflow, bundle_of, tmp_path):
    kernel = np.random.default_rng(0).standard_normal((4, 1, 3, 3), "float32")

    def function(x):
        y = jax.lax.conv_general_dilated(x, kernel, (2, 1), "SAME", feature_group_count=2)
        y = jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        y = jax.lax.fori_loop(0, 3, lambda _, v: jax.nn.gelu(v, approximate=False) + 1, y)
        return y, y.reshape(4, -1).at[jnp.array([0, 2])].add(1.0), jnp.cumsum(y, 3)

    bundle = bundle_of(exports.text_of(function, np.ones((1, 2, 8, 8), "float32")))
    assert exported(hloflow, bundle, tmp_path / "m.mlpackage", "coreml")["worst_share"] < 1


@needs("coremltools")
def test_package_that_cannot_be_replayed_is_written_only_unchecked(
    hloflow, bundle_of, tmp_path, in_this_process, monkeypatch
):
    kernel = np.random.default_rng(0).standard_normal((2, 2, 3, 3), "float32")

    def transposed(x):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), [(1, 1)] * 2, lhs_dilation=(2, 2))

    bundle = bundle_of(exports.text_of(transposed, np.ones((1, 2, 4, 4), "float32")))
    words = "export", bundle, tmp_path / "m.mlpackage", "--to", "coreml"
    assert exported(hloflow, bundle, tmp_path / "checked.mlpackage", "coreml")["worst_share"] < 1
    from hloflow.tasks.operations.export import coreml_replay

    monkeypatch.delitem(coreml_replay._OURS, "conv_transpose")
    refused = hloflow(*words)
    assert refused.code == 2 and "conv_transpose" in refused.err and not words[2].exists()
    first, again = (hloflow(*words, "--no-validate", "--json").json for _ in range(2))
    assert (first["validation"], again["validation"]) == ("skipped", "skipped")
    assert again["up_to_date"] and "never checked" in hloflow(*words, "--no-validate").out


TABLE = np.arange(97 * 2, dtype="float32").reshape(97, 2)


def hashed(factor):
    with jax.enable_x64(True):
        ids = np.zeros(3, "int64")
        return exports.text_of(lambda a, b: jnp.asarray(TABLE)[(a * factor + b) % 97], ids, ids)


@needs("coremltools")
def test_arithmetic_that_overflows_int32_on_ordinary_ids_is_refused(hloflow, bundle_of, tmp_path):
    words = "export", bundle_of(hashed(100003)), tmp_path / "m.mlpackage", "--to", "coreml"
    refused = hloflow(*words)
    assert refused.code == 2 and "narrows 64-bit integers" in refused.err
    assert not words[2].exists() and hloflow(*words, "--no-validate").code == 0


@needs("coremltools")
def test_arithmetic_that_overflows_only_on_huge_ids_gives_nan(hloflow, bundle_of, tmp_path):
    exported(hloflow, bundle_of(hashed(1009)), tmp_path / "m.mlpackage", "coreml")
    run, a, b = package(tmp_path / "m.mlpackage"), np.array([45210, 2 * 10**6, 0]), np.arange(3)
    [rows], [huge] = run(a=a, b=b).values(), run(a=a * 2, b=b).values()
    np.testing.assert_array_equal(rows, TABLE[(a * 1009 + b) % 97])
    assert np.isnan(huge).all()


LOOKUP = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 4)

    def forward(self, ids, shifted):
        scores = self.table(ids) + self.table(shifted + 1).sign()
        return RESULT

def build():
    return Net(), (torch.tensor([0, 1], dtype=torch.int32),) * 2
"""
STABLEHLO = """
from jax.extend.backend import get_backend
import jax
cpu = get_backend("cpu")
program = cpu.compile_and_load(open(dest).read(), cpu.devices()[:1])
made = program.execute([jax.device_put(array) for array in inputs.values()])
outputs = dict(zip(["scores", "label"], made))
"""


def lookup_bundle(folder, result):
    (folder / "model.py").write_text(LOOKUP.replace("RESULT", result))
    convert_directly(f"{folder / 'model.py'}:build", folder / "b")
    return folder / "b"


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    result = '{"scores": scores, "label": scores.amax(-1).int()}'
    return lookup_bundle(tmp_path_factory.mktemp("lookup"), result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "needed", "script"),
    [
        ("stablehlo", "jax", STABLEHLO),
        ("orbax", "orbax", ORBAX),
        ("savedmodel", "tensorflow", TENSORFLOW),
        ("coreml", "coremltools", None),
    ],
    ids=["stablehlo", "orbax", "savedmodel", "coreml"],
)
def test_export_gives_no_answer_where_the_bundle_refuses(
    hloflow, lookup, tmp_path, to, needed, script
):
    if not importlib.util.find_spec(needed):
        pytest.skip(f"no {needed}")
    dest = tmp_path / ("m.mlir" if to == "stablehlo" else "m.mlpackage")
    exported(hloflow, lookup, dest, to)
    for ids, shifted in ((9, 0), (-1, 0), (0, 8)):
        given = {"ids": np.int32([1, ids]), "shifted": np.int32([shifted, 1])}
        made = stock(script, dest, tmp_path, **given) if script else package(dest)(**given)
        assert made.keys() == {"scores", "label"}
        assert np.isnan(made["scores"]).all() and (made["label"] == -(2**31)).all()


@pytest.mark.slow
def test_export_that_could_not_show_a_bad_id_is_refused(hloflow, tmp_path):
    bundle = lookup_bundle(tmp_path, "scores.argmax(-1)")
    words = "export", bundle, tmp_path / "m.mlir", "--to", "stablehlo"
    refused = hloflow(*words)
    assert refused.code == 2 and "can't be NaN" in refused.err and not words[2].exists()
    assert hloflow(*words, "--no-validate").code == 0


def test_export_that_answers_for_a_bad_id_fails_its_check(
    hloflow, llama_bundle, tmp_path, in_this_process, monkeypatch
):
    words = "export", llama_bundle, tmp_path / "m.mlir", "--to", "stablehlo"
    assert "makes logits NaN" in hloflow(*words).out
    words[2].unlink()
    monkeypatch.setattr("hloflow.ir.rewrite.guards.refuse_inputs", lambda *_: None)
    failed = hloflow(*words)
    assert failed.code == 3 and "logits isn't NaN" in failed.err


@needs("coremltools")
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "%c = stablehlo.constant dense<4294967296> : tensor<2xi64>\n"
            "%y = stablehlo.add %x, %c : tensor<2xi64>",
            "4294967296, which doesn't survive",
        ),
        (
            "%c = stablehlo.popcnt %x : tensor<2xi64>\n"
            "%y = stablehlo.shift_left %c, %x : tensor<2xi64>",
            "stablehlo.popcnt, stablehlo.shift_left",
        ),
        ("%y = stablehlo.and %x, %x : tensor<2xi64>", "stablehlo.and"),
        (
            "%y = stablehlo.custom_call @log(%x) {has_side_effect = true}"
            " : (tensor<2xi64>) -> tensor<2xi64>",
            "side effects: log",
        ),
    ],
)
def test_what_core_ml_lacks_is_refused_by_name(hloflow, bundle_of, tmp_path, body, cause):
    head = "func.func @main(%x: tensor<2xi64>) -> tensor<2xi64>"
    bundle = bundle_of(f"{head} {{\n{body}\nreturn %y : tensor<2xi64>\n}}")
    refused = hloflow("export", bundle, tmp_path / "m.mlpackage", "--to", "coreml")
    assert refused.code == 2 and cause in refused.err and not (tmp_path / "m.mlpackage").exists()


@needs("tensorflow")
def test_stock_tensorflow_gives_smollm2_its_own_logits(hloflow, tmp_path):
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} can't be fetched")
    inputs = dict(tokenizer("The capital of France is the city of", return_tensors="np"))
    convert_directly(name, tmp_path / "b", seq_len=inputs["input_ids"].shape[1], dtype="f32")
    exported(hloflow, tmp_path / "b", tmp_path / "s", "savedmodel")
    specs = load(tmp_path / "b").manifest.functions["forward"].inputs
    typed = {spec.name: inputs[spec.name].astype(spec.dtype) for spec in specs}
    ours = stock(TENSORFLOW, tmp_path / "s", tmp_path, **typed)["logits"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        wanted = model(**{key: torch.tensor(value) for key, value in inputs.items()}).logits.numpy()
    print(f"largest difference: {np.abs(ours - wanted).max():.2g}")
    np.testing.assert_allclose(ours, wanted, atol=1e-3)


@needs("coremltools")
def test_core_ml_takes_int8_weights_and_refuses_int4_by_name(hloflow, example, tmp_path):
    for scheme in ("int8", "int4"):
        convert_directly(example, tmp_path / scheme, quantize=scheme)
    assert exported(hloflow, tmp_path / "int8", tmp_path / "a.mlpackage", "coreml")["checked"]
    refused = hloflow("export", tmp_path / "int4", tmp_path / "b.mlpackage", "--to", "coreml")
    assert refused.code == 2 and "--quantize int8" in refused.err


@needs("coremltools")
def test_core_ml_does_not_blame_int8_weights_for_another_op(hloflow, tmp_path):
    weight = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
    (source := tmp_path / "m.mlir").write_text(
        jax.jit(lambda x, n: (x @ weight, jax.lax.population_count(n)))
        .lower(np.ones((2, 8), "float32"), np.ones(2, "int32"))
        .as_text()
    )
    assert convert_directly(source, tmp_path / "b", quantize="int8").weights == 2
    refused = hloflow("export", tmp_path / "b", tmp_path / "b.mlpackage", "--to", "coreml")
    assert refused.code == 2 and "popcnt" in refused.err and "Rewrite the source" in refused.err
