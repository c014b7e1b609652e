"""Rows that join and leave a batch, and chats that go on from a saved state."""

import random

import numpy as np
import pytest
import torch

from hloflow.runtime import load
from hloflow.runtime.generate import session
from hloflow.runtime.generate.engine import CHUNK_TOKENS, Engine
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.saved import SavedStates
from hloflow.spec.generation import long_steps
from scripts.architectures.trial import save_tiny
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.runtime.generate.theirs import text, their_logits, their_tokens

slow = pytest.mark.slow


def asked(loaded, prompt, count, **more):
    [made] = session.continuations(loaded.manifest, [prompt], Sampling(max_new_tokens=count))
    vars(made).update(more)
    return made


def watched(loaded, monkeypatch):
    """The batch and the tokens of each call through the layers."""
    calls, advance = [], type(loaded).advance

    def noting(own, function, *given, stages=None):
        sizes = own.manifest.functions[function].sizes
        calls.extend([(sizes["batch"], sizes["tokens"])] * (not stages or not stages.start))
        advance(own, function, *given, stages=stages)

    monkeypatch.setattr(type(loaded), "advance", noting)
    return calls


def assert_each_gets_what_it_gets_alone(loaded, longest, seed):
    """They arrive at any step, some share a start with an earlier one, and some leave early."""
    rng, engine, texts = random.Random(seed), Engine(loaded, SavedStates(8)), []
    while len(texts) < 32 or engine.is_busy:
        for _ in range(rng.choice([0, 0, 0, 1, 5]) * (len(texts) < 32)):
            prompt = text(rng.choice([rng.randint(1, 40), rng.randint(1, longest)]), len(texts))
            if (ended := [t for t in texts if t.ended_by]) and rng.random() < 0.5:
                earlier = rng.choice(ended)
                prompt = [*earlier.prompt, *earlier.tokens[: rng.choice([0, 99])], *prompt][
                    :longest
                ]
            texts.append(asked(loaded, prompt, rng.randint(1, 14), resumes=True))
            engine.waiting.append(texts[-1])
        if texts and rng.random() < 0.1:
            rng.choice(texts).cancelled = True
        assert not any(each.error for each in engine.step())
    assert any(each.reused for each in texts) or not long_steps(loaded.manifest.functions)
    for each in texts:
        alone = list(session.greedy(loaded, each.prompt, each.room))
        assert each.tokens == (alone[: len(each.tokens)] if each.cancelled else alone)
    return texts


@pytest.mark.parametrize("seed", range(2))
def test_each_of_32_gets_the_tokens_that_it_gets_alone(chat_bundle, seed):
    assert_each_gets_what_it_gets_alone(load(chat_bundle), 80, seed)


@slow
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"batch": [1, 2, 8]}),
        ("mistral", {"batch": 3}),
        ("llama", {"batch": [1, 4], "tensor_parallel": 2, "devices": 4, "seq_len": 100}),
    ],
)
def test_so_it_does_in_chunks_and_on_several_devices(tmp_path, architecture, options):
    source = tiny_checkpoint(tmp_path / "m", architecture, layers=2, max_position_embeddings=800)
    convert_directly(source, tmp_path / "b", no_validate=True, **options)
    loaded = load(tmp_path / "b")
    for seed in range(3):
        texts = assert_each_gets_what_it_gets_alone(
            loaded, loaded.manifest.context_length - 16, seed
        )
    last = max((t for t in texts if not t.cancelled), key=lambda each: each.reused)
    assert last.tokens == their_tokens(source, last.prompt, last.room, eos_token_id=None)


@slow
@pytest.mark.parametrize("name", ["Qwen3_5", "Gemma3", "DeepseekV4"])
def test_so_it_does_with_recurrent_windowed_and_compressed_state(tmp_path, name):
    save_tiny(f"{name}ForCausalLM", tmp_path / "m")
    convert_directly(tmp_path / "m", tmp_path / "b", no_validate=True, batch=[1, 4], seq_len=600)
    for seed in range(2):
        assert_each_gets_what_it_gets_alone(load(tmp_path / "b"), 580, seed)


def test_batch_is_the_smallest_that_holds_the_rows(chat_bundle, monkeypatch):
    loaded = load(chat_bundle)
    calls, texts = watched(loaded, monkeypatch), [asked(loaded, [5, 6], n) for n in (3, 6)]
    list(session.extend(loaded, texts))
    assert [batch for batch, tokens in calls if tokens == 1] == [4, 4, 1, 1, 1]


@slow
def test_long_prompt_holds_the_others_up_for_one_chunk(long_source, tmp_path, monkeypatch):
    convert_directly(long_source, tmp_path / "b", batch=[1, 4], no_validate=True)
    loaded = load(tmp_path / "b")
    calls, engine = watched(loaded, monkeypatch), Engine(loaded)
    running, long, late = (asked(loaded, text(count), 30) for count in (5, 1500, 5))
    engine.waiting += [running, long]
    list(engine.step()), list(engine.step())
    engine.waiting.append(late)
    while not long.tokens:
        calls.clear()
        assert running in list(engine.step())
        assert sum(tokens for _, tokens in calls if tokens > 1) <= CHUNK_TOKENS
    assert len(late.tokens) > 2


def test_next_turn_reads_only_what_is_new(long_bundle, monkeypatch):
    loaded, chat = load(long_bundle), [{"role": "user", "content": "a long story " * 60}]
    answer = "".join(first := loaded.generate(chat, 4))
    assert (first.completion_tokens, first.finish_reason, first.cached_tokens) == (4, "length", 0)
    chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": "and then?"}]
    expected, calls = load(long_bundle).generate([chat], 4)[0], watched(loaded, monkeypatch)
    [second] = loaded.generate([chat], 4)
    assert second.tokens == expected.tokens and second.cached_tokens > first.prompt_tokens - 256
    assert [tokens for _, tokens in calls if tokens > 1] == [256]


@pytest.mark.parametrize("count", [9, 2040])
def test_logprobs_are_transformers_own(long_source, long_bundle, count):
    loaded = load(long_bundle)
    made = asked(loaded, text(count), 3, scores_prompt=True)
    made.ask_logprobs(2)
    list(session.extend(loaded, [made]))
    ids, ours = [*made.prompt, *made.tokens], made.prompt_logprobs + made.logprobs
    theirs = torch.tensor(their_logits(long_source, [ids])[0, :-1]).log_softmax(-1)
    assert [each.token for each in ours] == ids[1:]
    np.testing.assert_allclose(
        [e.logprob for e in ours], theirs[range(len(ours)), ids[1:]], atol=5e-4
    )
    np.testing.assert_allclose([[*e.top.values()] for e in ours], theirs.topk(2).values, atol=5e-4)


def test_text_that_fails_leaves_the_others_alone(chat_bundle):
    loaded = load(chat_bundle)
    good, bad = asked(loaded, [5, 6], 4), asked(loaded, [5, 9999], 4)
    (engine := Engine(loaded)).waiting.extend([good, bad])
    while engine.is_busy:
        list(engine.step())
    assert bad.error and good.tokens == list(session.greedy(loaded, [5, 6], 4))
