"""Folders that sentence-transformers saved, against that library's own `encode`."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer

from hloflow.runtime import load
from hloflow.spec.errors import InputError, ValidationError
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.sources.read.huggingface.running import edit_json, read_model
from tests.tokenizer import save_tokenizer

TEXTS = ["a short one", "another text, longer"]


def save_model(folder, after, architecture="BertModel", seed=0, **settings):
    torch.manual_seed(seed)
    base = tiny_checkpoint(folder / "base", architecture, layers=1, seed=seed)
    save_tokenizer(base, None)
    edit_json(base / "tokenizer_config.json", pad_token="<unk>")
    steps = [modules.Transformer(str(base)), *after()]
    SentenceTransformer(modules=steps, device="cpu", **settings).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def usual():
    return [modules.Pooling(32, "mean"), modules.Dense(32, 12), modules.Normalize()]


def assert_embeds_like_the_library(source, bundle, texts=TEXTS, atol=1e-5):
    theirs = SentenceTransformer(str(source), device="cpu")
    given = theirs.tokenizer(texts, padding=True, return_tensors="np")
    ours = load(bundle)(input_ids=given["input_ids"], attention_mask=given["attention_mask"])
    embedding = ours["sentence_embedding"].astype("float32")
    np.testing.assert_allclose(embedding, theirs.encode(texts), atol=atol, strict=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("sentences"), usual)


def test_bundle_gives_the_sentence_embedding(source, tmp_path):
    summary = convert_directly(source, tmp_path / "b", batch=2, seq_len=24)
    assert "sentence-transformers" in summary.validation.reference
    assert_embeds_like_the_library(source, tmp_path / "b")


def assert_tokenizes_like_the_library(source, stored, texts):
    theirs = SentenceTransformer(str(source), device="cpu").preprocess(texts)
    ours = Tokenizer.from_buffer(stored).encode_batch(texts)
    assert [each.ids for each in ours] == theirs["input_ids"].tolist()
    assert [each.attention_mask for each in ours] == theirs["attention_mask"].tolist()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {"max_seq_length": 20, "do_lower_case": True}),
        ("bert", {"max_seq_length": None}),
        ("bert", {"tokenizer_args": {"model_max_length": 9, "truncation_side": "left"}}),
        ("bert", {"processing_kwargs": {"text": {"max_length": 14, "padding": "max_length"}}}),
        ("roberta", {"max_seq_length": 17}),
    ],
)
def test_stored_tokenizer_cuts_and_pads_as_the_library_does(
    source, tmp_path, export_cache, name, settings
):
    copy = shutil.copytree(source, tmp_path / "copy")
    (copy / "sentence_bert_config.json").unlink()
    (copy / f"sentence_{name}_config.json").write_text(json.dumps(settings))
    edit_json(copy / "tokenizer_config.json", model_max_length=1000)
    stored = read_model(copy, export_cache).assets["tokenizer.json"]
    assert_tokenizes_like_the_library(copy, stored, ["Short", "A Long One " * 20])


def test_stored_tokenizer_adds_the_default_prompt_unless_a_text_has_one(
    source, tmp_path, export_cache
):
    copy = shutil.copytree(source, tmp_path / "copy")
    prompts = {"query": "Find (it):\n ", "document": "text: "}
    settings = {"prompts": prompts, "default_prompt_name": "query"}
    edit_json(copy / "config_sentence_transformers.json", **settings)
    ours = Tokenizer.from_buffer(read_model(copy, export_cache).assets["tokenizer.json"])
    theirs = SentenceTransformer(str(copy), device="cpu")
    for name in (None, *prompts):
        [features] = theirs.encode(["a b"], prompt_name=name, output_value=None)
        assert ours.encode(prompts.get(name, "") + "a b").ids == features["input_ids"].tolist()


def test_no_tokenizer_is_stored_where_it_would_give_other_ids(source, tmp_path, export_cache):
    copy = shutil.copytree(source, tmp_path / "copy")
    call = {"text": {"add_special_tokens": False}}
    edit_json(copy / "sentence_bert_config.json", processing_kwargs=call)
    assert "tokenizer.json" not in read_model(copy, export_cache).assets


def every_pooling():
    modes = ["lasttoken", "cls", "max", "mean_sqrt_len_tokens", "weightedmean"]
    gelu = torch.nn.GELU()
    dense = modules.Dense(160, 16, bias=False, activation_function=gelu, use_residual=True)
    return [modules.Pooling(32, modes), modules.Dropout(), dense, modules.LayerNorm(16)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "after", "settings"),
    [
        ("BertModel", every_pooling, {"truncate_dim": 9}),
        ("qwen3", lambda: [modules.Pooling(32, "lasttoken"), modules.Normalize()], {}),
        ("t5", usual, {}),
    ],
)
def test_other_modules_and_transformers(tmp_path, architecture, after, settings):
    source = save_model(tmp_path, after, architecture, **settings)
    convert_directly(source, tmp_path / "b", batch=2, seq_len=24)
    assert_embeds_like_the_library(source, tmp_path / "b")


@pytest.mark.slow
def test_cast_bundle_takes_the_next_fine_tunes_modules_too(source, tmp_path):
    convert_directly(source, tmp_path / "b", batch=2, seq_len=24, dtype="bf16")
    tuned = save_model(tmp_path, usual, seed=1)
    convert_directly(tmp_path / "b", tmp_path / "c", checkpoint=tuned)
    assert_embeds_like_the_library(tuned, tmp_path / "c", atol=0.03)


@pytest.mark.slow
def test_a_fault_in_our_pooling_is_caught_by_the_library(source, tmp_path, monkeypatch):
    from hloflow.tasks.sources.read.huggingface import sentence_head

    monkeypatch.setattr(sentence_head, "_pool", lambda mode, hidden, mask: hidden.mean(1))
    wrong = read_model(source, tmp_path / "cache", seq_len=24)
    with pytest.raises(ValidationError, match="sentence_embedding"):
        convert_directly(source, tmp_path / "b", tamper=lambda _: wrong, batch=2, seq_len=24)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_published_model_gives_the_librarys_embedding(tmp_path, name):
    convert_directly(f"sentence-transformers/{name}", tmp_path / "b", batch=2, seq_len=24)
    assert_embeds_like_the_library(f"sentence-transformers/{name}", tmp_path / "b")
    stored, texts = (tmp_path / "b/assets/tokenizer.json").read_bytes(), ["a", "word " * 600]
    assert_tokenizes_like_the_library(f"sentence-transformers/{name}", stored, texts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, "its LSTM module"),
        ({"type": "custom_st.Projection"}, "code of its own"),
        ({"path": "../base"}, "outside its folder"),
        ({"path": "2_Gone"}, "doesn't exist"),
    ],
)
def test_a_module_that_is_not_read_is_refused(source, tmp_path, change, message):
    for path in source.iterdir():
        (tmp_path / path.name).symlink_to(path)
    listed = json.loads((source / "modules.json").read_text())
    listed[2] |= change
    (tmp_path / "modules.json").unlink()
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(InputError, match=message):
        read_model(tmp_path, tmp_path / "cache")


@pytest.mark.slow
def test_the_bare_transformer_can_be_asked_for(source, tmp_path):
    model = read_model(source, tmp_path, leave_out=["modules.json"])
    outputs = [spec.name for spec in model.functions["forward"].outputs]
    assert outputs == ["last_hidden_state", "pooler_output"]
