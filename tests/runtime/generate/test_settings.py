"""The checkpoint's generation settings, against transformers' `generate`."""

import json
import shutil

import pytest
import torch
import transformers

from hloflow.runtime import load
from hloflow.runtime.generate import session
from hloflow.spec.errors import InputError
from tests.pipeline import convert_directly
from tests.tasks.sources.read.huggingface.running import edit_json, plain_model

FILE, PROMPT = "generation_config.json", "abcab"


@pytest.fixture(scope="module")
def model(long_bundle):
    return load(long_bundle)


@pytest.fixture(scope="module")
def theirs(long_source):
    plain = plain_model(long_source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(long_source)

    def written(stored, prompt=PROMPT, **call):
        plain.generation_config = transformers.GenerationConfig(eos_token_id=2, **stored)
        given = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        made = plain.generate(**given, **{"do_sample": False, "tokenizer": tokenizer, **call})
        return made[0, given.input_ids.shape[1] :].tolist()

    written.decode = lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True)
    return written


@pytest.fixture
def ours(model, monkeypatch):
    extend = session.extend

    def written(*arguments, **settings):
        seen = []
        monkeypatch.setattr(session, "extend", lambda *a: seen.extend(a[1]) or extend(*a))
        list(model.generate(*arguments, **settings))
        return seen[0].tokens

    return written


# Each is made from what the model writes with no settings, so that it changes that.
SETTINGS = {
    "suppress_tokens": lambda free: [free[1], 5000],
    "begin_suppress_tokens": lambda free: free[:3],
    "repetition_penalty": lambda free: 1.7,
    "encoder_repetition_penalty": lambda free: 9.0,
    "no_repeat_ngram_size": lambda free: 1,
    "bad_words_ids": lambda free: [free[2:4], [2]],
    "sequence_bias": lambda free: [[[free[0], 7], 30.0], [[9], 0.8]],
    "forced_eos_token_id": lambda free: 2,
    "exponential_decay_length_penalty": lambda free: [3, 2.5],
}
LIKELY_END = {"sequence_bias": [[[2], 50.0]]}
REPEATS = {"sequence_bias": [[[70], 9.0], [[71], 9.0], [[72], 9.0]]}


@pytest.mark.parametrize("name", [*SETTINGS, "all"])
def test_greedy_tokens_are_those_of_transformers(theirs, ours, carrying, name):
    free = theirs({}, max_new_tokens=30)
    stored = {key: make(free) for key, make in SETTINGS.items() if name in (key, "all")}
    carrying(
        {FILE: {**stored, "do_sample": True, "temperature": 5.0, "cache_implementation": "hybrid"}}
    )
    assert ours(PROMPT, 30) == theirs(stored, max_new_tokens=30) != free


@pytest.mark.parametrize(
    ("stored", "prompt"),
    [
        ({"max_new_tokens": 7, "max_length": 9}, PROMPT),
        ({"max_length": 11, "forced_eos_token_id": [9, 2]}, PROMPT),
        ({"max_length": 30, "min_length": 9, **LIKELY_END}, PROMPT),
        ({"max_length": 30, "min_length": 25, "min_new_tokens": 3, **LIKELY_END}, PROMPT),
        ({"max_length": 25, "no_repeat_ngram_size": 3, **REPEATS}, PROMPT),
        ({"max_length": 25, "encoder_no_repeat_ngram_size": 2, **REPEATS}, "aabbcca"),
        (
            {"max_length": 6, "forced_bos_token_id": 1, "begin_suppress_tokens": [2], **LIKELY_END},
            "a",
        ),
    ],
)
def test_lengths_are_those_of_transformers(theirs, ours, carrying, stored, prompt):
    carrying({FILE: stored})
    assert ours(prompt) == theirs(stored, prompt)


def test_text_ends_with_the_checkpoints_stop_string(model, theirs, carrying):
    ordinary = {"suppress_tokens": [0, 1, 2]}
    free = theirs.decode(theirs(ordinary, max_new_tokens=12))
    for stop in (free[5:7], PROMPT[-1] + free[0]):
        carrying({FILE: (stored := {"stop_strings": [stop], **ordinary})})
        expected = theirs.decode(theirs(stored, max_new_tokens=12))
        assert "".join(model.generate(PROMPT, 12)) == expected != free


def test_an_older_checkpoint_has_its_settings_in_its_config(theirs, ours, carrying):
    stored = {"repetition_penalty": 1.7}
    carrying({FILE: None, "config.json": {**stored, "max_length": 20, "num_beams": 1}})
    assert ours(PROMPT * 5, 30) == theirs(stored, PROMPT * 5, max_new_tokens=30)


def test_sampling_starts_from_the_checkpoints_settings(theirs, ours, carrying):
    stored = {"do_sample": True, "top_k": 3, "temperature": 50.0, "suppress_tokens": [*range(40)]}
    carrying({FILE: stored})
    torch.manual_seed(0)
    for call, count in (({"top_p": 0.99}, 3), ({"do_sample": True}, 3), ({"top_k": 2}, 2)):
        drawn = {
            theirs(stored, max_new_tokens=1, **call | {"do_sample": True})[0] for _ in range(25)
        }
        assert {ours(PROMPT, 1, seed=seed, **call)[0] for seed in range(25)} == drawn
        assert len(drawn) == count


@pytest.mark.parametrize(
    "stored",
    [
        {"num_beams": 4},
        {"guidance_scale": 1.5},
        {"penalty_alpha": 0.6},
        {"cache_implementation": "quantized"},
        {"watermarking_config": {"bias": 2.0}},
        {"repetition_penalty": "high"},
        {"bad_words_ids": [[5000]]},
        {"max_length": 3},
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(
    long_bundle, hloflow, theirs, carrying, stored
):
    carrying({FILE: stored})
    [name], words = stored, ("generate", long_bundle, "--prompt", PROMPT, "--json")
    outcome = hloflow(*words)
    assert outcome.code == 2 and name in outcome.err
    outcome = hloflow(*words, "--set", f"{name}=null", "--max-new-tokens", 4)
    assert outcome.json["tokens"] == theirs({}, max_new_tokens=4)


def test_an_unknown_setting_is_refused(model):
    with pytest.raises(InputError, match="Did you mean repetition_penalty"):
        model.generate(PROMPT, repetition_penality=2)


@pytest.mark.slow
def test_a_suppressed_token_is_never_written(long_source, theirs, hloflow, tmp_path):
    stored = {"suppress_tokens": theirs({}, max_new_tokens=2)}
    edit_json(shutil.copytree(long_source, tmp_path / "m") / FILE, **stored)
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=16, no_validate=True)
    outcome = hloflow("generate", tmp_path / "b", "--prompt", PROMPT, "--json")
    assert json.loads(outcome.out)["tokens"] == theirs(stored, max_new_tokens=12)
