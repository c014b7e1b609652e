"""Prompts reach the model, and its tokens read on from them."""

from types import SimpleNamespace

import pytest
import transformers

from hloflow.runtime import load
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.errors import InputError
from hloflow.storage.bundle.reader import Bundle

WORDS = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", *"gothesa", "▁s", "▁se", "▁sea"]
PARTS = (
    "{% for m in messages %}{% for part in m['content'] | selectattr('type', 'equalto', 'text') %}"
    "{{ part['text'] }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    merges = [("▁", "s"), ("▁s", "e"), ("▁se", "a")]
    return transformers.LlamaTokenizer(vocab={w: i for i, w in enumerate(WORDS)}, merges=merges)


def text_of(tokenizer, template=""):
    assets = {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(),
        "chat_template.jinja": template.encode(),
    }
    return Text(SimpleNamespace(asset=assets.get))


def have_the_model_write(monkeypatch, words):
    tokens = map(WORDS.index, words)
    monkeypatch.setattr(Sampling, "choose", lambda *_: next(tokens))


@pytest.mark.parametrize(
    ("prompt", "rest"), [("go to the", " sea"), ("go to the s", "e sea"), ("go é", "é sea")]
)
def test_text_reads_on_from_the_prompt(tokenizer, llama_bundle, monkeypatch, prompt, rest):
    loaded = load(llama_bundle)
    loaded._text = text_of(tokenizer)
    loaded._text.bundle = loaded.bundle
    pieces = {" sea": ["▁sea"], "e sea": ["e", "▁sea"], "é sea": ["<0xC3>", "<0xA9>", "▁sea"]}
    have_the_model_write(monkeypatch, pieces[rest])
    assert "".join(loaded.generate(prompt, len(pieces[rest]))) == rest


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
