import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.tasks.operations.export.huggingface import folder
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, tree
from tests.tasks.operations.export.huggingface.stock import (
    QUICK,
    WIDE,
    assert_writes_as_the_bundle,
    config_of,
    exported,
    loaded,
)
from tests.tokenizer import save_tokenizer

pytestmark = pytest.mark.usefixtures("in_this_process")
slow = pytest.mark.slow


def weights_in(place):
    return {k: t for path in place.glob("model*.safetensors") for k, t in load_file(path).items()}


def edit_weights(source, change):
    weights = {key: tensor.clone() for key, tensor in weights_in(source).items()}
    save_file(change(weights), source / "model.safetensors", {"format": "pt"})


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def test_plain_bundle_gives_back_its_checkpoint(
    hloflow, llama, llama_bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(folder, "_SHARD_BYTES", 30_000)
    words = "export", llama_bundle, tmp_path / "hf", "--to", "huggingface"
    assert "Exported the model to" in hloflow(*words).out
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 2
    assert_same(weights_in(tmp_path / "hf"), weights_in(llama))
    assert loaded(tmp_path / "hf").dtype == torch.bfloat16
    assert hloflow(*words, "--json").json["up_to_date"]


@pytest.mark.slow
def test_tokenizer_files_are_the_sources_own(wide_source, quantised, tmp_path):
    exported(quantised("int4"), tmp_path / "hf", no_validate=True)
    theirs, ours = tree(wide_source), tree(tmp_path / "hf")
    assert all(ours[n] == theirs[n] for n in theirs.keys() - {"config.json", "model.safetensors"})


def test_bundle_with_no_config_is_refused(hloflow, mlp_bundle, tmp_path):
    refused = hloflow("export", mlp_bundle, tmp_path / "hf", "--to", "huggingface")
    assert refused.code == 2 and "has no transformers config" in refused.err


@slow
def test_bucket_gets_the_same_files_with_no_local_copy(quantised, s3, tmp_path):
    exported(quantised("int4"), tmp_path / "hf")
    exported(quantised("int4"), f"{s3.url}/serving/hf", dequantize=True, no_validate=True)
    exported(quantised("int4"), f"{s3.url}/serving/hf", overwrite=True)
    held = {n: files.read_bytes(f.url) for n, f in files.list_files(f"{s3.url}/serving").items()}
    assert held == {f"hf/{name}": data for name, data in tree(tmp_path / "hf").items()}


def test_draft_head_comes_from_the_source_and_must_be_unchanged(llama, tmp_path):
    source, bundle, dest = shutil.copytree(llama, tmp_path / "m"), tmp_path / "b", tmp_path / "hf"
    edit_weights(source, lambda own: own | {"mtp.fc.weight": torch.randn(4, 4)})
    convert_directly(source, bundle, **QUICK)
    exported(bundle, dest)
    assert_same(weights_in(dest), weights_in(source))

    moved = source.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"(?s)source can't be read.*--leave-out mtp.fc.weight"):
        exported(bundle, tmp_path / "other")
    with pytest.raises(InputError, match="names nothing"):
        exported(bundle, tmp_path / "other", leave_out="mpt")
    exported(bundle, tmp_path / "without", leave_out="mtp")
    assert_same(weights_in(tmp_path / "without"), weights_in(llama))
    convert_directly(bundle, tmp_path / "again", store="zarr")
    exported(tmp_path / "again", tmp_path / "found", source=str(moved))
    assert_same(weights_in(tmp_path / "found"), weights_in(dest))

    edit_weights(moved, lambda own: own | {"mtp.fc.weight": own["mtp.fc.weight"] + 1})
    with pytest.raises(InputError, match=r"no longer has the same mtp\.fc\.weight"):
        exported(bundle, tmp_path / "other", source=str(moved))
    with pytest.raises(InputError, match="before it changed"):
        convert_directly(moved, bundle, **QUICK)


@slow
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_vision_tower_is_copied_with_its_adapter_merged(tmp_path, scheme):
    from tests.adapters import train_adapter

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=96, **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        image_token_id=95,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(source := tmp_path / "m")
    (source / "preprocessor_config.json").write_text(
        '{"image_processor_type": "CLIPImageProcessor"}'
    )
    merged = train_adapter(loaded(source), tmp_path / "lora", target_modules=["q_proj"])
    convert_directly(source, tmp_path / "b", checkpoint=tmp_path / "lora", quantize=scheme, **QUICK)
    exported(tmp_path / "b", dest := tmp_path / "hf")
    assert_writes_as_the_bundle(dest, tmp_path / "b")
    ours, theirs = (
        m.model.vision_tower.state_dict() for m in (loaded(dest), merged.merge_and_unload())
    )
    torch.testing.assert_close(ours, theirs)
    assert tree(dest)["preprocessor_config.json"] == tree(source)["preprocessor_config.json"]
    shutil.rmtree(source)
    exported(tmp_path / "b", tmp_path / "text", leave_out=["*vision_tower*", "*projector*"])


@slow
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_two_ranks_checkpoint_with_a_lora(tmp_path, scheme):
    from tests.adapters import save_adapter
    from tests.distributed import write_by_two_ranks

    source = tiny_checkpoint(tmp_path / "m", **WIDE)
    (tmp_path / "ranks").mkdir()
    ranks = write_by_two_ranks(source, tmp_path / "ranks") / "fsdp2"
    merged = save_adapter(source, tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    (source / "model.safetensors").unlink()
    convert_directly(tmp_path / "lora", tmp_path / "b", checkpoint=ranks, quantize=scheme, **QUICK)
    exported(tmp_path / "b", tmp_path / "hf")
    assert_writes_as_the_bundle(tmp_path / "hf", tmp_path / "b")
    if not scheme:
        torch.testing.assert_close(loaded(tmp_path / "hf").state_dict(), merged.state_dict())


@slow
@pytest.mark.parametrize("held", ["both, apart", "only the head"])
def test_config_and_names_say_what_is_tied(tmp_path, held):
    """vLLM goes by the config alone, and takes a tied weight only from the embedding."""
    source = tiny_checkpoint(tmp_path / "m", tie_word_embeddings=True)
    table = "model.embed_tokens.weight"
    if apart := held == "both, apart":
        edit_weights(source, lambda own: own | {"lm_head.weight": own[table].flip(0)})
    else:
        edit_weights(source, lambda own: {"lm_head.weight": own.pop(table), **own})
    named = config_of(source) | {"architectures": ["FSDPLlamaForCausalLM"]}
    (source / "config.json").write_text(json.dumps(named))
    convert_directly(source, tmp_path / "b", dtype="bf16", **QUICK)
    exported(tmp_path / "b", dest := tmp_path / "hf")
    config = config_of(dest)
    assert (config["architectures"], config["dtype"]) == (["LlamaForCausalLM"], "bfloat16")
    assert config["tie_word_embeddings"] != apart
    assert table in weights_in(dest) and ("lm_head.weight" in weights_in(dest)) == apart


@slow
@pytest.mark.parametrize("architecture", ["bert", "t5", "vit", "gpt2"])
def test_models_of_other_kinds(tmp_path, architecture):
    source = tiny_checkpoint(tmp_path / "m", architecture, layers=2)
    convert_directly(source, tmp_path / "b")
    exported(tmp_path / "b", tmp_path / "hf")
    assert_same(loaded(tmp_path / "hf").state_dict(), loaded(source).state_dict())


@slow
def test_embedding_model_keeps_its_modules(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_tokenizer(base := tiny_checkpoint(tmp_path / "base", "BertModel", layers=1), None)
    first = modules.Transformer(str(base))
    first.tokenizer.pad_token = "<unk>"
    steps = [first, modules.Pooling(32, "mean"), modules.Dense(32, 12), modules.Normalize()]
    (theirs := SentenceTransformer(modules=steps)).save(
        str(tmp_path / "m"), create_model_card=False
    )
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=16)
    exported(tmp_path / "b", tmp_path / "hf")
    ours = SentenceTransformer(str(tmp_path / "hf"))
    np.testing.assert_array_equal(ours.encode(["one", "three"]), theirs.encode(["one", "three"]))


@slow
@pytest.mark.parametrize("scheme", [None, "int8", "fp8", "int4"])
def test_smollm2(tmp_path, scheme):
    convert_directly(
        "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "b", quantize=scheme, seq_len=128
    )
    exported(tmp_path / "b", tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    written = assert_writes_as_the_bundle(tmp_path / "hf", tmp_path / "b", prompt["input_ids"], 24)
    assert "Paris" in tokenizer.decode(written)
