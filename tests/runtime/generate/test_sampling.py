"""Chats, sampling, stop strings and several prompts."""

import json

import numpy as np
import pytest
import torch
import transformers

from hloflow.runtime import load
from hloflow.runtime.generate.sampling import Sampling
from hloflow.spec.errors import InputError
from tests.pipeline import convert_directly
from tests.runtime.generate.theirs import their_tokens

CHAT = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two"},
    {"role": "user", "content": "three"},
]


@pytest.fixture(scope="module")
def model(long_bundle):
    return load(long_bundle)


@pytest.mark.parametrize("seed", range(60))
def test_chances_are_those_of_transformers_warpers(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, 50).astype("float32")
    temperature, k, p = rng.uniform(0.3, 2), int(rng.integers(1, 70)), rng.uniform(0.1, 1)
    scores = torch.tensor(logits)[None]
    rarer = {
        "top_h": 0.8,
        "min_p": 0.1,
        "typical_p": 0.7,
        "epsilon_cutoff": 0.04,
        "eta_cutoff": 0.2,
    }
    chosen = {name: value for name, value in rarer.items() if rng.random() < 0.3}
    chosen |= {"temperature": temperature, "top_k": k, "top_p": p}
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_h": transformers.TopHLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
        "epsilon_cutoff": transformers.EpsilonLogitsWarper,
        "eta_cutoff": transformers.EtaLogitsWarper,
    }
    for name in (name for name in warpers if name in chosen):
        scores = warpers[name](chosen[name])(None, scores)
    tokens, chances = Sampling(**chosen).chances(logits)
    ours = np.zeros(50)
    ours[tokens] = chances
    np.testing.assert_allclose(ours, scores.softmax(-1)[0], atol=1e-6)


def test_seed_repeats_a_sample_and_greedy_is_the_default(model):
    def written(**settings):
        return "".join(model.generate("abc", 12, **settings))

    assert written(temperature=2, seed=1) == written(temperature=2, seed=1)
    assert len({written(), *(written(temperature=2, seed=seed) for seed in (1, 2))}) == 3
    assert written() == written(seed=5) == written(temperature=0) == written(top_k=1)


def test_messages_go_through_the_template(long_source, long_bundle, model, hloflow, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(long_source)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    (tmp_path / "chat.json").write_text(json.dumps(CHAT), encoding="utf-8-sig")
    words = "--messages", tmp_path / "chat.json", "--max-new-tokens", 6, "--json"
    result = hloflow("generate", long_bundle, *words).json
    assert result["tokens"] == their_tokens(long_source, ids, 6)
    assert "".join(model.generate(CHAT, 6)) == result["text"]


def test_text_ends_before_the_first_stop_string(model):
    whole = "".join(model.generate("abc", 30, temperature=2, seed=3))
    for stop in (whole[9:12], [whole[15:18], whole[4:7] + "\0"]):
        ours = "".join(model.generate("abc", 30, temperature=2, seed=3, stop=stop))
        assert ours == whole[: whole.index(stop if isinstance(stop, str) else stop[0])]
    assert (
        "".join(model.generate("abc", 30, temperature=2, seed=3, stop=whole[-2:] + "\0")) == whole
    )


@pytest.mark.slow
def test_several_prompts_give_what_each_gives_alone(long_source, model, tmp_path, hloflow):
    convert_directly(long_source, tmp_path / "b", batch=2, seq_len=300, no_validate=True)
    prompts = ["a", "bc" * 140, CHAT, "def", "g" * 90]
    alone = ["".join(model.generate(prompt, 8)) for prompt in prompts]
    assert load(tmp_path / "b").generate(prompts, 8) == alone
    both = hloflow(
        "generate", tmp_path / "b", "--prompt", "b" * 296, "--prompt", "b" * 299, "--json"
    )
    found = [(len(r["tokens"]) + r["prompt_tokens"], r["ended_by"]) for r in both.json["results"]]
    assert found == [(301, "seq_len")] * 2


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("a", {"max_new_tokens": -1}, "max-new-tokens can't be -1"),
        ("a", {"temperature": -1}, "temperature can't be -1"),
        ("a", {"temperature": float("nan")}, "temperature can't be nan"),
        ("a", {"top_p": 0}, "top-p can't be 0"),
        ("a", {"top_k": 0.5}, "top-k can't be 0.5"),
        ("a", {"stop": [""]}, "stop can't be"),
        ([], {}, "a text or a list of messages"),
        ([5, 6], {}, "token ids"),
        (CHAT[0], {}, "a text or a list of messages"),
        ([{"role": "user", "text": "a"}], {}, "message 1 needs a role and a content"),
    ],
)
def test_bad_call_gets_one_error_at_once(model, prompt, settings, message):
    with pytest.raises(InputError, match=message):
        model.generate(prompt, **settings)
