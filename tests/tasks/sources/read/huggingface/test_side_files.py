"""The config, tokenizer and stop tokens are the trained model's own, and are never half read."""

import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer

from hloflow.spec.errors import InputError
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import oracle_of
from tests.tasks.sources.read.huggingface.running import (
    assert_computes,
    edit_json,
    plain_model,
    read_model,
)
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
        ("generation_config.json", b'{"top_k": 5, "top_k": null}', "gives top_k twice"),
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


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"rope_scaling": YARN}, "rope_parameters.rope_theta to 7.0.*its rope_scaling.* 10000"),
        ({"rope_theta": 5e5}, "rope_theta to 500000.0.*its rope_parameters.* 7.0"),
    ],
)
def test_a_rope_setting_that_transformers_would_drop_is_refused(
    llama, export_cache, added, message
):
    edit_json(llama / "config.json", rope_parameters=ROPE, **added)
    with pytest.raises(InputError, match=message):
        read_model(llama, export_cache)


def test_rope_scaling_beside_a_text_config_is_refused(llama, export_cache):
    text = json.loads((llama / "config.json").read_text())
    linear = {"rope_type": "linear", "factor": 4.0}
    whole = {"model_type": "llava", "text_config": text, "rope_scaling": linear}
    (llama / "config.json").write_text(json.dumps(whole))
    with pytest.raises(InputError, match=r"rope_scaling.*its text_config\.rope_parameters"):
        read_model(llama, export_cache)


@pytest.mark.slow
def test_rope_settings_that_agree_are_all_used(llama, export_cache):
    edit_json(llama / "config.json", rope_parameters=ROPE | YARN)
    meant = plain_model(llama)
    edit_json(llama / "config.json", rope_parameters=ROPE, rope_scaling=YARN, rope_theta=7.0)
    assert_computes(read_model(llama, export_cache), meant)


@pytest.mark.parametrize("alone", [False, True])
def test_padding_and_truncation_left_in_a_tokenizers_file_are_not_kept(llama, export_cache, alone):
    save_tokenizer(llama)
    saved = Tokenizer.from_file(str(llama / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=4, pad_token="<unk>")
    saved.save(str(llama / "tokenizer.json"))
    theirs = transformers.AutoTokenizer.from_pretrained(llama)(["a", "a long one"])["input_ids"]
    if alone:
        (llama / "tokenizer_config.json").unlink()
    ours = Tokenizer.from_buffer(read_model(llama, export_cache).assets["tokenizer.json"])
    assert [each.ids for each in ours.encode_batch(["a", "a long one"])] == theirs


OWN_TOKENIZER = """
import tokenizers, transformers

class Shouting(transformers.PreTrainedTokenizerFast):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("a", "A")

class Reversing(transformers.PreTrainedTokenizerFast):
    def __call__(self, text):
        return super().__call__(text[::-1])
"""


@pytest.mark.slow
def test_a_tokenizers_own_code_is_used_or_refused(llama, export_cache):
    def use(name):
        own = {"AutoTokenizer": [None, f"own.{name}"]}
        edit_json(llama / "tokenizer_config.json", tokenizer_class=name, auto_map=own)

    save_tokenizer(llama)
    (llama / "own.py").write_text(OWN_TOKENIZER)
    use("Shouting")
    with pytest.raises(InputError, match="--trust-remote-code"):
        read_model(llama, export_cache)
    stored = read_model(llama, export_cache, trust_remote_code=True).assets["tokenizer.json"]
    assert Tokenizer.from_buffer(stored).encode("ab").tokens == ["A", "b"]
    use("Reversing")
    with pytest.raises(InputError, match="Reversing gives other ids"):
        read_model(llama, export_cache, trust_remote_code=True)


@pytest.mark.slow
def test_a_trusted_generate_of_the_checkpoints_own_is_refused(llama, export_cache):
    (llama / "custom_generate").mkdir()
    (llama / "custom_generate" / "generate.py").write_text("def generate(model): ...")
    options = {"trust_remote_code": True, "forward_only": False}
    with pytest.raises(InputError, match="--leave-out custom_generate"):
        read_model(llama, export_cache, **options)
    read_model(llama, export_cache, leave_out=["custom_generate"], **options)


def test_the_template_for_tools_is_carried(llama, export_cache):
    save_tokenizer(llama, {"default": "{{ messages }}", "tool_use": "{{ tools }}"})
    assert read_model(llama, export_cache).assets["tool_use.jinja"] == b"{{ tools }}"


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
