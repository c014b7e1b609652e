"""A rounded bundle matches a source that is rounded alike, so the original is run too."""

import numpy as np
import pytest
import torch

from hloflow.runtime import load
from hloflow.spec.errors import ValidationError
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.sources.read.huggingface.running import (
    edit_weights,
    example_inputs,
    plain_model,
    plain_output,
    read_model,
    run,
)

SHORT = {"forward_only": True, "seq_len": 16}
BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"


def deepseek(folder, seed=0):
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes |= {"first_k_dense_replace": 0, "moe_intermediate_size": 16, "num_key_value_heads": 4}
    sizes |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "v_head_dim": 8}
    tiny_checkpoint(folder, "DeepseekV3ForCausalLM", layers=1, dtype="bfloat16", **sizes)
    bias = 20 + 0.05 * torch.randn(8, generator=torch.Generator().manual_seed(seed))
    edit_weights(folder, lambda own: own | {BIAS: bias})
    return bias.numpy()


@pytest.mark.slow
def test_what_transformers_keeps_in_f32_is_not_rounded(tmp_path):
    bias = deepseek(tmp_path / "a")
    model = read_model(tmp_path / "a", tmp_path / "cache", dtype="bf16")
    np.testing.assert_array_equal(model.weights[BIAS].read(), bias, strict=True)
    inputs = example_inputs(model)
    theirs = plain_output(plain_model(tmp_path / "a", "bfloat16"), inputs)
    errors = np.linalg.norm(run(model, inputs)["logits"].astype("f4") - theirs, axis=-1)
    assert np.median(errors / np.linalg.norm(theirs, axis=-1)) < 0.02


@pytest.mark.slow
def test_new_weights_for_a_bundle_keep_the_same_types(tmp_path):
    deepseek(tmp_path / "a")
    convert_directly(tmp_path / "a", tmp_path / "first", dtype="bf16", **SHORT)
    bias = deepseek(tmp_path / "b", seed=1)
    convert_directly(tmp_path / "first", tmp_path / "second", checkpoint=tmp_path / "b")
    np.testing.assert_array_equal(load(tmp_path / "second").weights[BIAS].read(), bias, strict=True)


def test_f16_spares_the_layers_that_transformers_does(tmp_path):
    folder = tiny_checkpoint(tmp_path / "t5", "t5", layers=1)
    ours = read_model(folder, tmp_path / "cache", dtype="f16").weights
    theirs = plain_model(folder, "float16").state_dict()
    assert {n: f"torch.{t.dtype}" for n, t in ours.items()} == {
        n: str(theirs[n].dtype) for n in ours
    }
    assert {t.dtype for t in ours.values()} == {"float16", "float32"}


@pytest.mark.slow
def test_a_checkpoint_that_rounding_damages_is_refused(tmp_path):
    """The two biases nearly cancel, and what is left of them is what the model has learned."""
    folder, offset = tiny_checkpoint(tmp_path / "a", "gpt2", layers=1), 100 + torch.randn(32)
    plain = convert_directly(folder, tmp_path / "plain", dtype="bf16", **SHORT)
    assert plain.validation.status == "passed"

    def shifted(own):
        table, bias = "transformer.wpe.weight", "transformer.h.0.attn.c_proj.bias"
        return own | {table: own[table] + 100, bias: own[bias] - offset}

    edit_weights(folder, shifted)
    with pytest.raises(
        ValidationError, match=r"damages this model by rounding transformer\.(wpe|h)"
    ):
        convert_directly(folder, tmp_path / "b", dtype="bf16", **SHORT)


FACTORIES = """
import numpy as np

random = np.random.default_rng(0)
first, second = (random.normal(size=(32, 32)).astype("f4") / 6 for _ in range(2))
x, small = random.normal(size=(8, 32)).astype("f4"), random.normal(size=32).astype("f4")
phases = random.uniform(0, 900, (8, 32)).astype("f4")


def in_jax(phases=phases):
    import jax.numpy as jnp

    def model(own, x):
        return jnp.cos(x @ own["first"] + own["bias"] + own["phases"]) @ own["second"]

    return model, (x,), {"first": first, "second": second, "bias": small, "phases": phases}


def with_statistics_and_a_table():
    import jax.numpy as jnp

    def model(own, x):
        return jnp.cos(x @ own["params"]["w"] - own["batch_stats"]["norm"]["mean"] + phases)

    return model, (x,), {"params": {"w": first}, "batch_stats": {"norm": {"mean": phases[0]}}}


def gently():
    return in_jax(phases / 900)


def in_torch(trained=True):
    import torch

    class Waves(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Linear(32, 32)
            self.first.weight.data, self.first.bias.data = torch.tensor(first), torch.tensor(small)
            if trained:
                self.phases = torch.nn.Parameter(torch.tensor(phases))
            else:
                self.register_buffer("phases", torch.tensor(phases))

        def forward(self, x):
            return (self.first(x) + self.phases).cos()

    return Waves(), (torch.tensor(x),)


def with_a_buffer():
    return in_torch(trained=False)


def with_tiny_weights():
    return lambda own, x: x @ own["w"] * 1e9, (x,), {"w": first * 1e-9}


def with_an_outlier():
    weight = first.copy()
    weight[0] = 1e4  # It meets only zeros, and leaves no code for the others of its group.
    return lambda own, x: (x * (np.arange(32) > 0)) @ own["w"], (x,), {"w": weight}
"""


@pytest.fixture
def factories(tmp_path):
    (tmp_path / "models.py").write_text(FACTORIES)
    return tmp_path / "models.py"


@pytest.mark.parametrize("name", ["in_jax", pytest.param("in_torch", marks=pytest.mark.slow)])
def test_damage_beyond_the_matmuls_is_refused_and_its_weight_named(factories, tmp_path, name):
    with pytest.raises(ValidationError, match=r"(?s)by rounding \S*phases.*--allow rounding"):
        convert_directly(f"{factories}:{name}", tmp_path / "b", dtype="bf16")
    assert not (tmp_path / "b" / "manifest.json").exists()


@pytest.mark.slow
def test_mild_or_accepted_rounding_is_published(factories, tmp_path):
    convert_directly(f"{factories}:gently", tmp_path / "a", dtype="bf16")
    convert_directly(f"{factories}:in_jax", tmp_path / "b", dtype="bf16", allow="rounding")
    assert load(tmp_path / "b").manifest.job.options["allow"] == ["rounding"]


@pytest.mark.slow
def test_a_modules_buffers_are_not_rounded(factories, tmp_path):
    convert_directly(f"{factories}:with_a_buffer", tmp_path / "b", dtype="bf16")
    types = {name: weight.dtype for name, weight in load(tmp_path / "b").manifest.weights.items()}
    assert types == {"first.weight": "bfloat16", "first.bias": "bfloat16", "phases": "float32"}


def test_a_functions_statistics_and_tables_are_not_rounded(factories, tmp_path):
    convert_directly(f"{factories}:with_statistics_and_a_table", tmp_path / "b", dtype="bf16")
    weights = load(tmp_path / "b").manifest.weights
    assert sorted((w.shape, w.dtype) for w in weights.values()) == [
        ((8, 32), "float32"),
        ((32,), "float32"),
        ((32, 32), "bfloat16"),
    ]


@pytest.mark.slow
def test_an_exports_constants_and_a_bundles_new_weights_are_judged_too(tmp_path):
    import jax
    from safetensors.numpy import save_file

    x, phases = np.ones((4, 32), "f4"), np.linspace(300, 900, 32, dtype="f4")
    for name, own in {"steep": phases, "gentle": phases / 900}.items():
        module = jax.jit(lambda x, own=own: jax.numpy.cos(x + own)).lower(x).as_text()
        (tmp_path / f"{name}.mlir").write_text(module)
    with pytest.raises(ValidationError, match="damages this model"):
        convert_directly(tmp_path / "steep.mlir", tmp_path / "b", dtype="bf16")
    convert_directly(tmp_path / "gentle.mlir", tmp_path / "a", dtype="bf16")
    save_file(dict.fromkeys(load(tmp_path / "a").weights, phases), tmp_path / "new.safetensors")
    with pytest.raises(ValidationError, match="damages this model"):
        convert_directly(tmp_path / "a", tmp_path / "b", checkpoint=tmp_path / "new.safetensors")


@pytest.mark.slow
def test_quantising_that_ruins_a_model_with_no_text_is_refused(factories, tmp_path):
    with pytest.raises(ValidationError, match="--quantize int8 damages this model"):
        convert_directly(f"{factories}:with_an_outlier", tmp_path / "b", quantize="int8")


@pytest.mark.slow
def test_weights_that_underflow_are_refused(factories, tmp_path):
    with pytest.raises(ValidationError, match=r"--dtype f16 damages this model: out0 moves by"):
        convert_directly(f"{factories}:with_tiny_weights", tmp_path / "b", dtype="f16")
    convert_directly(f"{factories}:with_tiny_weights", tmp_path / "c", dtype="bf16")
