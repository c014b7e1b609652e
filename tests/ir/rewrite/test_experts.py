"""`decode` computes the experts that its tokens chose, and no others."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from hloflow.ir import edits, mlir
from hloflow.ir.rewrite import expert_stacks, experts
from hloflow.ir.rewrite.expert_products import Products
from hloflow.runtime import load, xla
from hloflow.runtime.check.chain import validate_stored
from hloflow.runtime.compile_cache import CacheEntry
from hloflow.runtime.generate import session
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.targets.target import CPU, TARGETS
from hloflow.runtime.xla import compiler
from hloflow.spec.errors import ValidationError
from hloflow.spec.generation import steps
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.cache import Cache
from scripts.architectures.trial import save_tiny
from tests.architectures import OTHERS
from tests.checkpoints import tiny_checkpoint, tiny_model
from tests.ir.rewrite.programs import mixture, normal, program_of
from tests.pipeline import convert_directly, plan_for
from tests.tasks.sources.read.huggingface.running import plain_model

PROMPTS = [[5, 17, 80, 33, 9], [61, 44, 7]]
H100 = TARGETS["cuda:h100"]
slow = pytest.mark.slow

MODELS = {
    "mixtral": {"num_local_experts": 8},
    "qwen3-moe": {"num_experts": 17, "num_experts_per_tok": 3, "hidden_act": "gelu"},
    "GptOssForCausalLM": {"num_local_experts": 8},
    "Qwen2MoeForCausalLM": {"num_experts": 8},
    "DeepseekV3ForCausalLM": {"n_routed_experts": 8, "first_k_dense_replace": 0},
}


def checkpoint(folder, name, **config):
    return tiny_checkpoint(folder, name, layers=1, **OTHERS.get(name, {}) | MODELS[name] | config)


def layer_of(bundle, function):
    stages = Bundle.open(bundle).manifest.functions[function].stages
    return next(stage for stage in stages if stage.name == "model.layers.0")


def program_in(bundle, function):
    return Bundle.open(bundle).program(layer_of(bundle, function).program)


def read_on_demand(bundle, function):
    """The weights that the stored executable hands to a loop, and doesn't otherwise touch."""
    stage = layer_of(bundle, function)
    loaded = load(bundle).executable(stage.program)
    hlo = loaded.executable.hlo_modules()[0].to_string()
    entry = hlo[hlo.index("\nENTRY") :]
    lines = [line for line in entry.splitlines() if not re.search(r" (tuple|parameter)\(", line)]
    touched = set(re.findall(r"%[\w.-]+", "\n".join(lines)))
    parameters = re.findall(r"(%\S+) = \S+ parameter\((\d+)\)", entry)
    untouched = (stage.arguments[int(n)] for name, n in parameters if name not in touched)
    return {name for a in untouched if a.kind == "weight" for name in a.names}


def assert_sparse(bundle, function="decode"):
    weights = Bundle.open(bundle).manifest.weights
    routed = {name for name in weights if ".experts." in name and "bias" not in name}
    assert routed and read_on_demand(bundle, function) == routed


def assert_tokens_are_transformers_own(source, loaded):
    sampling = Sampling(max_new_tokens=8)
    texts = session.continuations(loaded.manifest, PROMPTS, sampling)
    list(session.extend(loaded, texts))
    for text in texts:
        ids = torch.tensor([text.prompt])
        theirs = plain_model(source).generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, eos_token_id=None
        )
        assert text.tokens == theirs[0, len(text.prompt) :].tolist()


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("mixtral", 2),
        pytest.param("GptOssForCausalLM", 2, marks=slow),
        *(pytest.param(name, 1, marks=slow) for name in MODELS),
    ],
)
def test_decode_reads_only_chosen_experts_for_transformers_tokens(name, batch, tmp_path, request):
    source = checkpoint(tmp_path / "m", name)
    convert_directly(source, tmp_path / "b", seq_len=16, batch=batch, no_validate=batch > 1)
    assert_sparse(tmp_path / "b")
    assert_tokens_are_transformers_own(source, load(tmp_path / "b"))
    assert_sparse(tmp_path / "b", "prefill")

    loaded = request.getfixturevalue("as_on_a_gpu")(tmp_path / "b")
    assert_tokens_are_transformers_own(source, loaded)
    decode = loaded.executable(layer_of(tmp_path / "b", "decode").program)
    assert "conditional(" not in decode.executable.hlo_modules()[0].to_string()
    held = sum(buffer.nbytes for buffer in loaded._placed._held.values())
    assert held == loaded.manifest.weight_bytes


@slow
@pytest.mark.parametrize("source", ["fp8-experts", "mxfp4", "bfloat16", "int4"])
def test_gpus_form_of_half_and_packed_experts_passes_validation(source, tmp_path, request):
    folder, options = Path(__file__).parents[2] / "fixtures" / "quantised" / source, {}
    if not folder.exists():
        sizes = {"hidden_size": 256, "intermediate_size": 256}
        folder = checkpoint(tmp_path / "m", "mixtral", dtype="bfloat16", **sizes)
        options = {"quantize": source} if source == "int4" else {}
    convert_directly(folder, tmp_path / "b", seq_len=16, **options)
    loaded = request.getfixturevalue("as_on_a_gpu")(tmp_path / "b")
    assert validate_stored(loaded.bundle, None, None, None, False).status == "passed"


@slow
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "name",
    [
        "DbrxForCausalLM",  # It loops over the experts that were chosen.
        "JetMoeForCausalLM",  # It sorts its tokens by expert, and splits them.
        "Llama4ForCausalLM",  # It gives every expert every token, and zeroes most of them.
        "ErgoForCausalLM",  # It has a norm after each expert.
    ],
)
def test_mixtures_with_code_of_their_own_pass_validation_and_are_sparse(name, dtype, tmp_path):
    if not hasattr(transformers, name):
        pytest.skip("this transformers doesn't have it")
    save_tiny(name, tmp_path / "m")
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=32, dtype=dtype)
    bundle = Bundle.open(tmp_path / "b")
    dense = []
    for key in bundle.manifest.programs:
        with mlir.parsed(bundle.program(key)) as module:
            block = mlir.main_block(module)
            own = set(filter(expert_stacks.is_for_each, mlir.operations(block)))
            experts.speed_up(module, "cpu")
            dense += [op in needed_by(edits.terminator(block)) for op in own]
    assert dense and not any(dense)


def needed_by(op):
    found = [op]
    for each in found:
        found += {*filter(None, map(edits.producer, edits.free_values(each)))} - {*found}
    return set(found)


@slow
def test_every_cache_length_has_a_sparse_decode(tmp_path):
    source = checkpoint(tmp_path / "m", "mixtral", max_position_embeddings=1024, dtype="bfloat16")
    convert_directly(source, tmp_path / "b")
    every = steps(Bundle.open(tmp_path / "b").manifest.functions)
    names = [step.name for step in every if step.tokens == 1]
    assert len(names) == 3
    for name in names:
        assert_sparse(tmp_path / "b", name)


@slow
def test_tensor_parallel_bundle_gives_the_same_tokens(tmp_path):
    source = checkpoint(tmp_path / "m", "mixtral")
    convert_directly(source, tmp_path / "b", seq_len=16, tensor_parallel=2)
    loaded = load(tmp_path / "b")
    assert_tokens_are_transformers_own(source, loaded)
    for function in ("prefill", "decode"):
        layer = loaded.executable(layer_of(tmp_path / "b", function).program)
        hlo = layer.executable.hlo_modules()[0].to_string()
        # Each device has half of each expert's 48 rows, and never gathers the rest.
        assert "f32[8,24,32]" in hlo and "f32[8,48,32]" not in hlo


@slow
@pytest.mark.parametrize(
    ("function", "dtype"), [("decode", "float32"), ("decode", "bfloat16"), ("prefill", "float32")]
)
@pytest.mark.parametrize("name", ["mixtral", "GptOssForCausalLM"])
def test_wrong_expert_fails_validation(name, function, dtype, tmp_path, monkeypatch, empty_cache):
    right = Products.by_one

    def wrong(self, projection, expert, tokens):
        return right(self, projection, mlir.stablehlo.xor(expert, experts.number(1)), tokens)

    source = checkpoint(tmp_path / "m", name, dtype=dtype)
    convert_directly(source, tmp_path / "good", seq_len=16)
    monkeypatch.setattr(Products, "by_one", wrong)
    program = program_in(tmp_path / "good", function)
    # A conversion compiles in another process, which takes the faulty executable from the cache.
    CacheEntry.of(Cache(str(empty_cache)), program, CPU, "full").put(xla.build_ahead(program, CPU))
    with pytest.raises(ValidationError, match="decode" if function == "decode" else "failed"):
        convert_directly(source, tmp_path / "b", seq_len=16)


@slow
def test_one_expert_left_unquantised_gives_each_a_branch(tmp_path):
    source, spared = checkpoint(tmp_path / "m", "mixtral"), ["*.experts.3.w1.*"]
    convert_directly(source, tmp_path / "b", seq_len=16, quantize="int8", unquantized=spared)
    taken = layer_of(tmp_path / "b", "decode").weights.values()
    assert {a.name.split(".")[-3] for a in taken if a.count} == {"w2", "w3"}
    assert_sparse(tmp_path / "b")


@slow
def test_mixtral_stored_stacked_is_sparse_too(tmp_path):
    model = tiny_model("mixtral", layers=1, num_local_experts=8)
    model.save_pretrained(tmp_path / "m", save_original_format=False)
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=16)
    assert "model.layers.0.mlp.experts.down_proj" in Bundle.open(tmp_path / "b").manifest.weights
    assert_sparse(tmp_path / "b")
    assert_tokens_are_transformers_own(tmp_path / "m", load(tmp_path / "b"))


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM", "Llama4ForCausalLM"])
def test_no_expert_of_a_real_size_is_copied(name, dtype, tmp_path):
    config = getattr(transformers, name).config_class(
        num_hidden_layers=1, head_dim=8, architectures=[name], dtype=dtype
    )
    config.save_pretrained(tmp_path)
    made = plan_for(tmp_path, seq_len=8).programs
    [stage] = (s for s in made.functions["decode"].stages if s.name == "model.layers.0")
    smallest_matrix = 2 * config.hidden_size * config.intermediate_size
    for target in (CPU, H100) if H100.installed else (CPU,):
        memory = xla.build_ahead(made.portable[stage.program], target).memory
        assert memory.temporary_bytes < smallest_matrix, target.name


@pytest.mark.parametrize(
    ("between", "sparse"),
    [
        pytest.param(jnp.tanh, True, id="by row"),
        pytest.param(lambda made: made - made.mean(0), False, id="across experts"),
        pytest.param(lambda made: made + made[:, ::-1], False, id="across tokens"),
    ],
)
def test_any_program_keeps_its_values_even_with_repeated_and_absent_choices(between, sparse):
    given = normal(2, 16), normal(12, 8, 16), np.array([[3, 3, 0], [0, -1, 12]], "int32")
    program = program_of(lambda *arrays: mixture(*arrays, between), *given)
    [ours] = xla.load_on_cpu(program, stock=False).on_host(given)
    np.testing.assert_allclose(ours, mixture(*given, between), atol=1e-5)
    assert bool(re.search(r"\bwhile\(", xla.optimised_hlo(program, CPU))) == sparse


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_many_tokens_keep_their_values_however_unevenly_they_choose(platform, monkeypatch):
    choices = np.random.default_rng(0).integers(-1, 13, (200, 3), "int32")
    choices[:190, 0] = 5
    given = normal(200, 16), normal(12, 8, 16), choices
    program = program_of(lambda *arrays: mixture(*arrays, jnp.tanh), *given)
    monkeypatch.setattr(compiler, "_speed_up", lambda module, _: experts.speed_up(module, platform))
    loaded = xla.load_on_cpu(program, stock=False)
    np.testing.assert_allclose(loaded.on_host(given)[0], mixture(*given, jnp.tanh), atol=1e-5)
    assert "[12,200,8]" not in loaded.executable.hlo_modules()[0].to_string()


def test_stacked_weights_wider_than_a_block_give_every_column():
    given = normal(1, 1024), normal(4, 700, 1024) / 32, np.array([[2, 1]], "int32")
    program = program_of(lambda *arrays: mixture(*arrays, jnp.tanh), *given)
    [ours] = xla.load_on_cpu(program, stock=False).on_host(given)
    np.testing.assert_allclose(ours, np.tanh(given[1][1:3] @ given[0][0]).sum(0)[None], atol=1e-5)
    assert xla.build_ahead(program, CPU).memory.temporary_bytes < given[1][0].nbytes / 2
