"""A context that is longer than any one call, against transformers' pass over the whole text."""

import json
import random

import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.runtime.generate import session
from hloflow.runtime.generate.schedule import schedule
from hloflow.spec.errors import InputError
from hloflow.spec.generation import long_steps
from hloflow.tasks.sources.read.huggingface.chunks import long_steps_for
from tests.architectures import OTHERS
from tests.checkpoints import VOCABULARY, tiny_checkpoint
from tests.pipeline import convert_directly, plan_for
from tests.runtime.generate.theirs import CAUSAL, text, their_logits, their_tokens


@pytest.mark.parametrize("seed", range(200))
def test_schedule_covers_the_text_in_order_and_never_passes_a_caches_end(seed):
    rng = random.Random(seed)
    context = rng.randint(257, rng.choice([600, 3000, 140_000]))
    steps = long_steps_for(context, rng.choice([32, 576, 4096]), rng.choice([4, 32, 512]))
    assert [step.slots for step in steps] == sorted(step.slots for step in steps)
    assert {step.slots for step in steps if step.tokens == 1} == {step.slots for step in steps}
    count, done, slots = rng.choice([context, rng.randint(1, context), rng.randint(1, 40)]), 0, 0
    for step, start in schedule([step for step in steps if step.tokens > 1], count):
        assert 0 <= start <= done < min(count, start + step.tokens) <= step.slots
        assert start + step.tokens <= step.slots >= slots
        done, slots = start + step.tokens, step.slots
    assert done >= count
    assert slots == min(step.slots for step in steps if step.slots >= count)


def test_default_context_is_one_to_chat_in(long_bundle, hloflow):
    manifest = json.loads((long_bundle / "manifest.json").read_text())
    assert manifest["context_length"] == 2048
    assert manifest["validation"]["targets"] == {"cpu": "run and passed"}
    shown = hloflow("inspect", long_bundle).out
    assert "context of 2048 tokens" in shown and "int64[1, 2048]" in shown


@pytest.mark.parametrize("count", [1, 10, 70, 126, 129, 510, 1500, 2044])
def test_tokens_are_transformers_own_after_any_prompt(long_source, long_bundle, count):
    ours = list(session.greedy(load(long_bundle), text(count), 5))
    assert ours == their_tokens(long_source, text(count), 5, eos_token_id=None)


def test_short_prompt_runs_only_the_short_programs(long_bundle):
    loaded = load(long_bundle)
    list(session.greedy(loaded, text(10), 3))
    ran = {e.program for e in loaded.manifest.executables if e.path in loaded.executables.in_use}
    functions = loaded.manifest.functions
    layers = {name for name in functions if functions[name].stages[1].program in ran}
    assert layers == {"chunk.16.512", "decode.512"}
    assert (
        functions["chunk.16.512"].stages[-1].program not in ran
    )  # One token's logits were wanted.


@pytest.mark.parametrize("count", [100, 300, 2048])
def test_forward_takes_any_length_and_a_mask(long_source, long_bundle, count):
    mask = np.ones((1, count), int)
    mask[0, :7] = mask[0, count // 2 : count // 2 + 9] = 0
    ours = load(long_bundle)(input_ids=[text(count)], attention_mask=mask)["logits"]
    theirs = their_logits(long_source, [text(count)], mask)
    np.testing.assert_allclose(ours[mask == 1], theirs[mask == 1], atol=2e-4)


@pytest.mark.parametrize("count", [3, 700])
def test_prefill_gives_the_whole_cache_that_decode_takes(long_source, long_bundle, count):
    loaded, ids = load(long_bundle), text(count + 1)
    cache = loaded.run({"input_ids": [ids[:-1]]}, "prefill")
    theirs = their_logits(long_source, [ids])
    np.testing.assert_allclose(cache.pop("logits"), theirs[:, :-1], atol=2e-4)
    assert {array.shape for array in cache.values()} == {(1, 2, 1100 + 256, 8)}
    step = loaded.run({"input_ids": [ids[-1:]], "position_ids": [[count]], **cache}, "decode")
    np.testing.assert_allclose(step["logits"], theirs[:, -1:], atol=2e-4)


def test_what_would_pass_the_end_is_refused(long_bundle):
    loaded = load(long_bundle)
    with pytest.raises(InputError, match="compiled for 2048"):
        loaded(input_ids=[text(2049)])
    cache = loaded.run({"input_ids": [[5]]}, "prefill")
    del cache["logits"]
    with pytest.raises(InputError, match="between 0 and 1792"):
        chunk = {"input_ids": [text(256)], "position_ids": [[1793]], **cache}
        loaded.run(chunk, "chunk.256.2048")


@pytest.mark.slow
def test_layers_that_were_not_traced_are_wired_as_those_that_were(tmp_path):
    config = {"max_position_embeddings": 300, "sliding_window": 40}
    source = tiny_checkpoint(tmp_path / "m", "gemma2", layers=7, **config)
    convert_directly(source, tmp_path / "b", batch=2)
    ids = [text(300), text(300, 1)]  # Its last chunk is ragged.
    ours = load(tmp_path / "b")(input_ids=ids)["logits"]
    np.testing.assert_allclose(ours, their_logits(source, ids), atol=2e-4)


def test_default_is_the_models_own_context_or_short_where_it_cannot_generate(tmp_path):
    def lengths(name, config, **options):
        source = tiny_checkpoint(tmp_path / name, name, layers=1, **config)
        functions = plan_for(source, **options).programs.functions
        return functions["forward"].inputs[0].shape[1], bool(long_steps(functions))

    assert lengths("gpt2", {"n_positions": 64}) == (64, False)
    assert lengths("llama", {"max_position_embeddings": 4096}, forward_only=True) == (128, False)


ROPES = {
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": 4.0},
    "longrope": {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]},
}


def with_rope(folder, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "original_max_position_embeddings": 600}
    config = {"max_position_embeddings": 2400, "rope_parameters": rope | ROPES[kind]}
    return tiny_checkpoint(folder, layers=1, **config)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "context"), [("llama3", 2048), ("yarn", 2048), ("longrope", 600)])
def test_scaled_rope_is_right_across_chunks(tmp_path, kind, context):
    source = with_rope(tmp_path / "m", kind)
    assert convert_directly(source, tmp_path / "b").context_length == context
    ours = load(tmp_path / "b")(input_ids=[text(context)])["logits"]
    np.testing.assert_allclose(ours, their_logits(source, [text(context)]), atol=2e-4)


@pytest.mark.slow
def test_longrope_past_its_switch_keeps_one_whole_forward(tmp_path, hloflow):
    source = with_rope(tmp_path / "m", "longrope")
    assert "no prefill, decode or chunks" in hloflow("plan", source, "--seq-len", 700).out
    convert_directly(source, tmp_path / "b", seq_len=700)
    ours = load(tmp_path / "b")(input_ids=[text(700)])["logits"]
    np.testing.assert_allclose(ours, their_logits(source, [text(700)]), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CAUSAL)
def test_every_causal_architecture_takes_a_long_prompt(tmp_path, name):
    longer = {"n_positions" if name == "gpt2" else "max_position_embeddings": 400}
    source = tiny_checkpoint(tmp_path / "m", name, layers=4, **OTHERS.get(name, {}) | longer)
    summary = convert_directly(source, tmp_path / "b", batch=2)
    assert summary.context_length == 400, summary.notes
    ours = list(session.greedy(load(tmp_path / "b"), text(390), 4))
    assert ours == their_tokens(source, text(390), 4, eos_token_id=None)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 1 << 40])
def test_layers_that_share_a_cache_and_pass_on_several_states(tmp_path, spans_of, size):
    spans_of(size)
    config = {
        "max_position_embeddings": 300,
        "vocab_size_per_layer_input": VOCABULARY,
        **dict.fromkeys(("hidden_size_per_layer_input", "laurel_rank"), 8),
        "num_kv_shared_layers": 2,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "activation_sparsity_pattern": [0.0] * 4,
    }
    source = tiny_checkpoint(tmp_path / "m", "Gemma3nForCausalLM", layers=4, **config)
    assert convert_directly(source, tmp_path / "b").context_length == 300
    ours = list(session.greedy(load(tmp_path / "b"), text(290), 4))
    assert ours == their_tokens(source, text(290), 4, eos_token_id=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"stages": 1}, {"stages": 9}, {"tensor_parallel": 2, "devices": 4}, {"store": "zarr"}],
    ids=str,
)
def test_any_layout_takes_a_long_prompt(long_source, tmp_path, options):
    convert_directly(long_source, tmp_path / "b", seq_len=800, **options)
    ours = list(session.greedy(load(tmp_path / "b"), text(510), 5))
    assert ours == their_tokens(long_source, text(510), 5, eos_token_id=None)
