"""The config, tokenizer and stop tokens are the trained model's own, and are never half read."""

import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer

from hloflow.spec.errors import InputError
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import oracle_of
from tests.tasks.read.huggingface.running import assert_computes, edit_json, plain_model, read_model
from tests.tokenizer import save_tokenizer

ROPE = {"rope_type": "default", "rope_theta": 7.0}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    tiny_checkpoint(folder, layers=2, seed=1, rope_parameters=ROPE, eos_token_id=9)
    save_tokenizer(folder, "tuned: {{ messages[0].content }}")
    edit_json(folder / "tokenizer_config.json", pad_token="<unk>")
    return folder


def stop_tokens(model):
    return json.loads(model.assets["tokens.json"])["stop"]


@pytest.mark.parametrize("named", ["", "model.safetensors"])
def test_a_fine_tune_brings_its_own_config_tokenizer_and_template(
    llama, tuned, export_cache, named
):
    save_tokenizer(llama)
    model = read_model(llama, export_cache, checkpoint=str(tuned / named))
    assert_computes(model, plain_model(tuned))
    assert model.assets["chat_template.jinja"].startswith(b"tuned")
    assert json.loads(model.assets["tokens.json"])["special"]["pad_token"] == "<unk>"
    assert stop_tokens(model) == [9]


def test_what_a_fine_tune_lacks_comes_from_its_base(llama, tuned, tmp_path, export_cache):
    save_tokenizer(llama)
    lacking = shutil.ignore_patterns("tokenizer*", "generation_config.json")
    partial = shutil.copytree(tuned, tmp_path / "partial", ignore=lacking)
    model = read_model(llama, export_cache, checkpoint=str(partial))
    assert "tokenizer.json" in model.assets and stop_tokens(model) == [9]
    assert model.assets["chat_template.jinja"].startswith(b"tuned")
    as_before = read_model(llama, export_cache, checkpoint=str(partial), leave_out=["config.json"])
    assert as_before.assets["config.json"] == (llama / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", b'{"eos_token_id": [2, 5],}', "isn't valid JSON"),
        ("generation_config.json", b"", "isn't valid JSON"),
        ("generation_config.json", b'{"eos_token_id": ["2", 5]}', "no quotes"),
        ("tokenizer_config.json", b'{"bos_token": "<s>",}', "isn't valid JSON"),
        ("special_tokens_map.json", b"[]", "doesn't hold an object"),
        ("chat_template.json", b"{'chat_template': 1}", "isn't valid JSON"),
        ("chat_template.jinja", "{{ 'é' }}".encode("cp1252"), "isn't UTF-8"),
        ("tokenizer.json", b'{"version": "1.0", "mod', "isn't valid JSON"),
        ("tokenizer.json", b'{"version": "1.0"}', "can't make a tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "LFS"),
    ],
)
def test_a_damaged_file_is_refused_by_name(llama, export_cache, name, content, message):
    save_tokenizer(llama)
    (llama / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        read_model(llama, export_cache)
    assert str(llama / name) in str(caught.value)
    assert stop_tokens(read_model(llama, export_cache, leave_out=[name])) == [2]


def test_byte_order_marks_change_nothing(llama, export_cache):
    save_tokenizer(llama)
    clean = read_model(llama, export_cache)
    for path in (*llama.glob("*.json"), *llama.glob("*.jinja")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    marked = read_model(llama, export_cache)
    assert (marked.assets, marked.functions) == (clean.assets, clean.functions)
    assert oracle_of(marked).checksums() == oracle_of(clean).checksums()


@pytest.mark.parametrize("name", ["num_hidden_layers", "num_local_experts"])
def test_a_count_past_the_limit_is_refused_before_anything_is_built(llama, export_cache, name):
    edit_json(llama / "config.json", **{name: 5000, "model_type": "lama"})
    with pytest.raises(InputError, match=f"{name} to 5000, and a model may have at most"):
        read_model(llama, export_cache)


@pytest.mark.slow
def test_a_sentencepiece_model_alone_gives_the_tokenizer(llama, export_cache):
    import sentencepiece

    lines = iter(["go to the market", "to the sea we go"] * 20)
    with (llama / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=24, model_type="bpe"
        )
    ours = Tokenizer.from_buffer(read_model(llama, export_cache).assets["tokenizer.json"])
    theirs = transformers.AutoTokenizer.from_pretrained(llama)
    assert ours.encode("go to the sea").ids == theirs("go to the sea")["input_ids"]
