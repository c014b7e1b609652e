"""Prompts reach the model, and its tokens read on from them."""

from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from hloflow.runtime import load
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.errors import InputError
from hloflow.storage.bundle.reader import Bundle

BYTES = ["<0xC3>", "<0xA9>", "<0x0A>", "<0xF0>", "<0x9F>"]
WORDS = ["<unk>", "<s>", "</s>", *BYTES, "▁", *"gothesa", "▁s", "▁se", "▁sea", "<|im_end|>"]
PARTS = (
    "{% for m in messages %}{% for part in m['content'] | selectattr('type', 'equalto', 'text') %}"
    "{{ part['text'] }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    merges = [("▁", "s"), ("▁s", "e"), ("▁se", "a")]
    made = transformers.LlamaTokenizer(vocab={w: i for i, w in enumerate(WORDS)}, merges=merges)
    made.add_tokens(WORDS[-1:], special_tokens=True)
    return made


@pytest.fixture(scope="module")
def model(tokenizer, llama_bundle):
    loaded = load(llama_bundle)
    loaded._text = text_of(tokenizer)
    loaded._text.bundle = loaded.bundle
    return loaded


def text_of(tokenizer, template=""):
    assets = {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(),
        "chat_template.jinja": template.encode(),
    }
    return Text(SimpleNamespace(asset=assets.get))


def have_the_model_write(monkeypatch, words):
    tokens = map(WORDS.index, words)
    monkeypatch.setattr(Sampling, "choose", lambda *_: next(tokens))
    monkeypatch.setattr(Sampling, "takes_the_likeliest", False)


@pytest.mark.parametrize(
    ("prompt", "rest"), [("go to the", " sea"), ("go to the s", "e sea"), ("go é", "é sea")]
)
def test_text_reads_on_from_the_prompt(model, monkeypatch, prompt, rest):
    pieces = {" sea": ["▁sea"], "e sea": ["e", "▁sea"], "é sea": ["<0xC3>", "<0xA9>", "▁sea"]}
    have_the_model_write(monkeypatch, pieces[rest])
    assert "".join(model.generate(prompt, len(pieces[rest]))) == rest


def test_any_tokens_give_the_text_that_transformers_decodes(tokenizer, model, monkeypatch):
    rng, usable = np.random.default_rng(0), [word for word in WORDS if word != "</s>"]
    drawn = (list(rng.choice([*usable, *BYTES * 2], 10)) for _ in range(40))
    for words in (["<0x0A>", "<0xF0>", "<0x9F>", "▁s"], ["a", "<0xC3>"], *drawn):
        have_the_model_write(monkeypatch, words)
        ids = tokenizer.encode("go") + list(map(WORDS.index, words))
        theirs = tokenizer.decode(ids, skip_special_tokens=True)
        assert "go" + "".join(model.generate("go", len(words))) == theirs, words


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_end|>", " sea\n"), ("\n<|im_end|> s", " sea"), ("\n", " sea"), ("|", " sea\n sea")],
)
def test_a_stop_string_may_name_a_special_token(model, monkeypatch, stop, text):
    have_the_model_write(monkeypatch, ["▁sea", "<0x0A>", "<|im_end|>", "▁sea"])
    assert "".join(model.generate("go", 4, stop=stop)) == text


def test_command_reads_on_from_the_prompt(tokenizer, llama_bundle, hloflow, monkeypatch):
    text = text_of(tokenizer)
    text.bundle = Bundle.open(llama_bundle)
    monkeypatch.setattr("hloflow.runtime.generate.tokenizer.Text", lambda _: text)
    have_the_model_write(monkeypatch, ["▁sea", "▁sea"])
    words = ["generate", llama_bundle, "--prompt", "go to the", "--max-new-tokens", 1]
    assert (hloflow(*words).out, hloflow(*words, "--json").json["text"]) == (" sea\n", " sea")


@pytest.mark.parametrize(
    "template", [PARTS, "{{ messages[0].content[0].text | trim }}", "{{ messages[0].content }}"]
)
def test_a_template_gets_the_prompt_in_the_form_that_it_takes(tokenizer, template):
    expected = tokenizer("go to the sea", add_special_tokens=False)["input_ids"]
    assert text_of(tokenizer, template).encode("go to the sea", chat=True) == expected


def test_a_template_that_drops_the_prompt_is_refused(tokenizer):
    text = text_of(tokenizer, "go {{ messages[0].value }}")
    with pytest.raises(InputError, match="leaves the prompt out"):
        text.encode("to the sea", chat=True)
