import json
import math
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hloflow.spec.errors import InputError
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.weights import StoredTensor
from hloflow.tasks.base.text.documents import EvalText, parse_eval_text, read_eval_text
from hloflow.tasks.steps.quality import perplexity
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, tree
from tests.tasks.sources.read.huggingface.running import plain_model
from tests.tokenizer import save_tokenizer

SECRET = "our customers' own words, which no bundle may hold."
CHAT = [{"role": "user", "content": "hello there"}, {"role": "assistant", "content": "good day"}]
TURNS = "{% for m in messages %}{{ m.content }};{% endfor %}{{ '>' if add_generation_prompt }}"
LINES = "\n".join(map(json.dumps, [{"text": SECRET}, {"messages": CHAT}, {"text": "ab"}]))


@pytest.fixture(scope="module")
def source(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("quality") / "m")
    save_tokenizer(folder, TURNS)
    (folder.parent / "eval.jsonl").write_text(LINES)
    return folder


def their_loss(source, length):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), plain_model(source)
    chat = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    nats = count = 0
    for ids in (tokenizer(SECRET)["input_ids"], chat, tokenizer("ab")["input_ids"]):
        for start in range(0, len(ids) - 1, length):
            window = torch.tensor([ids[start : start + length + 1]])
            nats += model.float()(window, labels=window).loss.item() * (window.shape[1] - 1)
            count += window.shape[1] - 1
    return nats / count, count


@pytest.mark.parametrize(
    ("options", "within"),
    [
        ({"dtype": "f32", "batch": 3, "forward_only": True}, 1e-5),
        pytest.param({}, 2e-3, marks=pytest.mark.slow),
        pytest.param({"dtype": "f32", "stages": 1}, 1e-5, marks=pytest.mark.slow),
        pytest.param({"dtype": "f32", "tensor_parallel": 2}, 1e-5, marks=pytest.mark.slow),
    ],
)
def test_figure_is_transformers_own_and_the_text_is_not_kept(
    source, tmp_path, monkeypatch, options, within
):
    text = source.parent / "eval.jsonl"
    convert_directly(source, tmp_path / "b", seq_len=16, eval_text=text, **options)
    bundle, (loss, tokens) = Bundle.open(tmp_path / "b"), their_loss(source, 16)
    quality = bundle.manifest.quality
    assert (quality.tokens, quality.loss) == (tokens, pytest.approx(loss, rel=within))
    assert quality.perplexity == pytest.approx(math.exp(quality.loss))
    assert not any(b"customers" in data for data in tree(tmp_path / "b").values())
    if "tensor_parallel" in options:
        return
    reads, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda self: reads.append(self.name) or read(self))
    assert perplexity._measure(bundle, read_eval_text(str(text))).loss == quality.loss
    assert sorted(reads) == sorted(bundle.manifest.weights)
    monkeypatch.setattr(perplexity, "_HELD_BYTES", 1)
    assert perplexity._measure(bundle, read_eval_text(str(text))).loss == pytest.approx(
        quality.loss
    )
    with pytest.raises(InputError, match="two tokens or more"):
        perplexity._measure(bundle, EvalText(("a",)))


def test_source_that_cannot_be_measured_is_refused_before_any_work(
    source, example, llama, tmp_path
):
    options = {"eval_text": source.parent / "eval.jsonl", "seq_len": 16}
    for other, said in ((example, "causal language model"), (llama, "needs a tokenizer")):
        with pytest.raises(InputError, match=said):
            convert_directly(other, tmp_path / "b", **options)
        assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_masked_language_model_has_no_perplexity(source, tmp_path):
    config = transformers.BertConfig.from_pretrained(tiny_checkpoint(tmp_path / "base", "bert"))
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "m")
    save_tokenizer(tmp_path / "m")
    with pytest.raises(InputError, match="causal language model"):
        convert_directly(
            tmp_path / "m", tmp_path / "b", eval_text=source.parent / "eval.jsonl", seq_len=16
        )


@given(st.integers(0, 200), st.integers(1, 40))
def test_windows_predict_every_token_but_the_first_once(count, length):
    windows = list(perplexity.windows_of(range(count), length))
    assert [token for window in windows for token in window[1:]] == list(range(1, count))
    assert all(2 <= len(window) <= length + 1 for window in windows)


@pytest.mark.parametrize("text", ["é one\ntwo", LINES], ids=["plain", "lines"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_as_windows_saves_it_is_the_same_text(text, encoding):
    saved = f"{text}\n\n".replace("\n", "\r\n").encode(encoding)
    assert parse_eval_text(saved, "t.txt") == parse_eval_text(text.encode(), "t.txt")


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b" \n", "has no text"),
        (b"caf\xe9 noir", "isn't UTF-8"),
        (b'{"text": "a"}\n{"text": "private', "line 2 isn't JSON"),
        (b'{"prompt": "private"}', "line 1 has neither"),
        (b'{"messages": [{"content": "private"}]}', "no role"),
        (b"private" * (1 << 20), "the limit is 4"),
    ],
    ids=range(6),
)
def test_bad_text_is_refused_and_not_quoted(data, said, tmp_path):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(InputError, match=said) as caught:
        read_eval_text(str(tmp_path / "t"))
    assert "private" not in str(caught.value).replace(str(tmp_path), "")


@given(st.binary(max_size=40) | st.text('{}[]":, \ntexmsagrolcn1', max_size=40).map(str.encode))
def test_any_bytes_give_documents_or_an_error_for_users(data):
    try:
        assert all(parse_eval_text(data, "t.txt").documents)
    except InputError as error:
        assert "t.txt" in str(error)
