"""Factories and `.pt2` files, each converted and then compared with its own framework."""

import runpy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from hloflow.runtime import load
from hloflow.spec.errors import InputError, ValidationError
from hloflow.tasks.base.job import Job
from hloflow.tasks.operations.batch.jobs import expand, read_job_file
from tests.paths import ROOT
from tests.pipeline import convert_directly, job_for
from tests.tasks.sources.read.python.factories import SCALED, TIED, factory

EXAMPLES = ROOT / "examples"
FEATURES = np.random.default_rng(7).normal(size=(2, 16)).astype("float32")


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def assert_tags_like_pytorch(bundle):
    model, (words,) = example("torch_module")["build"]()
    words = words.flip(1)
    ours = load(bundle)(words=words.numpy())["scores"]
    np.testing.assert_allclose(ours, model(words)["scores"].detach(), atol=1e-5)


def test_torch_module_is_cut_at_its_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    summary = convert_directly("examples.torch_module:build", tmp_path / "b")
    assert (summary.validation.status, summary.stages, summary.programs) == ("passed", 5, 3)
    assert "example" not in [case.name for case in summary.validation.cases]
    assert '"example"' in (tmp_path / "b/reports/validation.json").read_text()
    assert_tags_like_pytorch(tmp_path / "b")


def test_pt2_file_converts_without_its_code(tmp_path):
    torch.export.save(torch.export.export(*example("torch_module")["build"]()), tmp_path / "m.pt2")
    assert convert_directly(tmp_path / "m.pt2", tmp_path / "b").validation.status == "passed"
    assert_tags_like_pytorch(tmp_path / "b")

    whole = (tmp_path / "m.pt2").read_bytes()
    (tmp_path / "m.pt2").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"can't load .*m\.pt2"):
        convert_directly(tmp_path / "m.pt2", tmp_path / "cut")


def test_jax_function_takes_its_parameters_from_safetensors(tmp_path):
    made, weights = example("jax_function"), tmp_path / "w.safetensors"
    made["save"](weights)
    source = f"{EXAMPLES}/jax_function.py:build"
    summary = convert_directly(source, tmp_path / "b", checkpoint=weights)
    assert "run by JAX" in summary.validation.reference
    saved, loaded = load_file(weights), load(tmp_path / "b")
    assert set(loaded.weights) == set(saved)
    layers = [{n: saved[f"layers.{i}.{n}"] for n in ("kernel", "bias")} for i in range(3)]
    theirs = made["predict"]({"layers": layers}, FEATURES)["y"]
    np.testing.assert_allclose(loaded(x=FEATURES)["y"], theirs, atol=1e-5)


def test_flax_model_takes_its_parameters_from_orbax(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    made, source = example("flax_model"), f"{EXAMPLES}/flax_model:build"
    with pytest.raises(InputError, match="--checkpoint"):
        convert_directly(source, tmp_path / "b")
    made["save"](tmp_path / "w")
    convert_directly(source, tmp_path / "b", checkpoint=tmp_path / "w")
    model = made["Classifier"](nnx.Rngs(0))
    model.eval()
    ours = load(tmp_path / "b")(features=FEATURES)["logits"]
    np.testing.assert_allclose(ours, model(FEATURES)["logits"], atol=1e-5)


LINEN = """
    import flax.linen as nn, jax, numpy as np

    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids, train=False):
            x = nn.BatchNorm(use_running_average=not train)(nn.Embed(50, 8)(ids))
            return nn.Dense(3)(x), x.sum(1)

    def build():
        ids = np.arange(12).reshape(2, 6)
        return Net(), {"ids": ids, "train": False}, Net().init(jax.random.key(0), ids)
"""


@pytest.mark.slow
def test_linen_model_with_its_variables_in_memory_is_rounded_for_dtype(tmp_path):
    pytest.importorskip("flax.linen")
    convert_directly(factory(tmp_path, LINEN), tmp_path / "b", dtype="bf16")
    model, inputs, variables = runpy.run_path(str(tmp_path / "model.py"))["build"]()
    loaded = load(tmp_path / "b")
    assert loaded.weights["params.Dense_0.kernel"].dtype == "bfloat16"
    ours = loaded(ids=inputs["ids"])
    for name, theirs in zip(("out0", "out1"), model.apply(variables, **inputs), strict=True):
        np.testing.assert_allclose(ours[name], theirs, atol=0.03)


def test_module_on_meta_takes_every_weight_from_its_checkpoint(tmp_path):
    source, path = factory(tmp_path, TIED), tmp_path / "w.safetensors"
    net = runpy.run_path(str(tmp_path / "model.py"))["Net"]().eval()
    state = {name: value for name, value in net.state_dict().items() if name != "a.weight"}
    save_file({name: value for name, value in state.items() if name != "b.bias"}, path)
    with pytest.raises(InputError, match=r"no values for b\.bias"):
        convert_directly(source, tmp_path / "b", checkpoint=path)

    save_file(state, path)
    convert_directly(source, tmp_path / "b", checkpoint=path)
    loaded, x = load(tmp_path / "b"), torch.from_numpy(FEATURES)
    assert "a.weight" not in loaded.weights
    ours = loaded.run({"pair.0": FEATURES, "pair.1": 0 * FEATURES})["out0"]
    np.testing.assert_allclose(ours, net([x, 0 * x], 3).detach(), atol=1e-5)


def test_a_changed_factory_is_never_up_to_date(tmp_path):
    (tmp_path / "factor.py").write_text("FACTOR = 2")
    source = factory(tmp_path, "    import factor" + SCALED.format(factor="factor.FACTOR"))
    convert_directly(source, tmp_path / "b")
    assert convert_directly(source, tmp_path / "b").up_to_date
    (tmp_path / "factor.py").write_text("FACTOR = 3")
    with pytest.raises(InputError, match="before it changed"):
        convert_directly(source, tmp_path / "b")


def test_jax_itself_is_asked_and_not_only_what_it_lowered(tmp_path):
    only_when_traced = "(2 if isinstance(x, jax.core.Tracer) else 1)"
    with pytest.raises(ValidationError):
        convert_directly(factory(tmp_path, SCALED.format(factor=only_when_traced)), tmp_path / "b")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def builds(): ...", "no function build\n  Did you mean builds"),
        ("import no_such_package", r"importing model failed \(.*model.py, line 1\)"),
        ("def build():\n    raise SystemExit('no data')", "line 2.*no data"),
        ("def build():\n    return len", r"Return \(model, example_inputs\)"),
    ],
)
def test_a_bad_factory_gets_one_error(tmp_path, code, message):
    with pytest.raises(InputError, match=message):
        convert_directly(factory(tmp_path, code), tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_missing_module_or_factory_name_is_refused_before_any_work():
    with pytest.raises(InputError, match=r"no Python module no_such\.module"):
        job_for("no_such.module:build")
    with pytest.raises(InputError, match=r"torch_module\.py:build"):
        job_for(EXAMPLES / "torch_module.py")


def test_a_job_file_finds_a_factory_beside_itself(tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "small.py").touch()
    (tmp_path / "jobs.toml").write_text('[[job]]\nsource = "nets.small:build"\ndest = "out"')
    [entry] = expand(read_job_file(str(tmp_path / "jobs.toml")), str(tmp_path))
    job = Job.prepare(entry.source, entry.options)
    assert (job.source, job.options.entry) == (f"{tmp_path}/nets/small.py", "nets.small:build")
    assert Job.prepare(job.source, job.options) == job


ENCODER = """
import torch

def build():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    padding = torch.arange(6) >= torch.tensor([[4], [6]])
    inputs = {"src": torch.randn(2, 6, 16), "src_key_padding_mask": padding}
    return torch.nn.TransformerEncoder(layer, 2), inputs
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_stock_transformer_encoder_takes_a_padding_mask(tmp_path):
    convert_directly(factory(tmp_path, ENCODER), tmp_path / "b")
    torch.manual_seed(0)
    model, inputs = runpy.run_path(str(tmp_path / "model.py"))["build"]()
    ours = load(tmp_path / "b")(**{name: each.numpy() for name, each in inputs.items()})["out0"]
    np.testing.assert_allclose(ours, model.eval()(**inputs).detach(), atol=1e-5)
    real = ~inputs["src_key_padding_mask"]
    with torch.no_grad():  # Its fast path.
        np.testing.assert_allclose(ours[real], model(**inputs)[real], atol=1e-5)


CAUSAL = """
import torch

def build():
    mask = torch.nn.Transformer.generate_square_subsequent_mask(6)
    inputs = {"src": torch.randn(2, 6, 16), "tgt": torch.randn(2, 6, 16)}
    model = torch.nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    return model, inputs | {"src_mask": mask, "tgt_mask": mask.clone()}
"""


@pytest.mark.slow
def test_stock_transformer_takes_a_causal_mask(tmp_path):
    convert_directly(factory(tmp_path, CAUSAL), tmp_path / "b")
    torch.manual_seed(0)
    model, inputs = runpy.run_path(str(tmp_path / "model.py"))["build"]()
    ours = load(tmp_path / "b")(**{name: each.numpy() for name, each in inputs.items()})["out0"]
    np.testing.assert_allclose(ours, model.eval()(**inputs).detach(), atol=1e-5)


@pytest.mark.parametrize("result", ["x[x > 0][x[0].long()]", "x[x > 0].gather(0, x[0].long())"])
def test_a_shape_that_depends_on_the_data_is_refused_by_its_op(tmp_path, result):
    code = f"""
        import torch
        class Net(torch.nn.Module):
            def forward(self, x): return {result}
        def build(): return Net(), torch.ones(3, 4)
    """
    with pytest.raises(InputError, match=r"aten\.index\.Tensor.*depends on the data"):
        convert_directly(factory(tmp_path, code), tmp_path / "b")
