"""Checkpoints as they really come give a clean one's outputs, or a refusal that names the cause."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from hloflow.spec.errors import InputError
from hloflow.storage.tensors.lazy import AbsentTensor
from tests.checkpoints import tiny_checkpoint, tiny_model
from tests.tasks.sources.read.huggingface.running import (
    assert_computes,
    edit_json,
    edit_weights,
    plain_model,
    read_model,
)

NORM = "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


def test_indexed_shards_are_read_and_a_stray_file_is_not(tmp_path, clean_llama, export_cache):
    folder = tiny_checkpoint(tmp_path, layers=2, max_shard_size="30KB")
    (folder / "consolidated.safetensors").write_text("not a checkpoint")
    assert_computes(read_model(folder, export_cache), plain_model(clean_llama))


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin_is_read(llama, clean_llama, export_cache, zipped):
    state = load_file(clean_llama / "model.safetensors")
    torch.save(state, llama / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (llama / "model.safetensors").unlink()
    assert_computes(read_model(llama, export_cache), plain_model(clean_llama))


@pytest.mark.parametrize("stored", ["once", "without the prefix", "twice", "as the head"])
def test_tied_embeddings_ship_once(tmp_path, export_cache, stored):
    folder = tiny_checkpoint(tmp_path, layers=1, tie_word_embeddings=True)
    changes = {
        "once": lambda t: t,
        "without the prefix": lambda t: {k.removeprefix("model."): v for k, v in t.items()},
        "twice": lambda t: t | {"lm_head.weight": t[EMBEDDING].clone()},
        "as the head": lambda t: without(EMBEDDING)(t) | {"lm_head.weight": t[EMBEDDING]},
    }
    plain = tiny_model(layers=1, tie_word_embeddings=True)
    plain.set_attn_implementation("eager")
    edit_weights(folder, changes[stored])
    model = read_model(folder, export_cache)
    assert sum(weight.shape == (96, 32) for weight in model.weights.values()) == 1
    assert_computes(model, plain)


def test_a_head_that_differs_is_kept_though_the_config_ties_it(llama, clean_llama, export_cache):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    model = read_model(llama, export_cache)
    assert any("values differ" in note for note in model.notes)
    assert_computes(model, plain_model(clean_llama))


def test_old_key_names_ship_as_they_are(tmp_path, export_cache):
    clean, old = (tiny_checkpoint(tmp_path / name, "bert", layers=1) for name in ("clean", "old"))

    def renamed(key):
        return key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_weights(old, lambda tensors: {renamed(key): value for key, value in tensors.items()})
    model = read_model(old, export_cache)
    assert "bert.embeddings.LayerNorm.gamma" in model.weights
    assert_computes(model, plain_model(clean))


def test_mixed_dtypes_keep_their_bytes_and_the_weights_overrule_the_config(llama, export_cache):
    edit_weights(llama, lambda t: {k: v if k == NORM else v.bfloat16() for k, v in t.items()})
    model = read_model(llama, export_cache)
    assert (model.weights[NORM].dtype, model.weights[EMBEDDING].dtype) == ("float32", "bfloat16")
    assert model.functions["forward"].outputs[0].dtype == "bfloat16"
    assert "config says float32" in model.notes[0]
    assert "mix bfloat16 and float32" in model.notes[1]
    assert_computes(model, plain_model(llama))


def test_dtype_casts_weights_and_not_buffers(clean_llama, export_cache):
    model = read_model(clean_llama, export_cache, dtype="f16")
    assert {name for name, w in model.weights.items() if w.dtype != "float16"} == model.buffers
    assert_computes(model, plain_model(clean_llama, "float16").float())


def test_experts_stored_fused_are_read(tmp_path, export_cache):
    tiny_model("qwen3-moe", layers=1).save_pretrained(tmp_path, save_original_format=False)
    model = read_model(tmp_path, export_cache)
    assert model.weights["model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 48, 32)
    assert_computes(model, plain_model(tmp_path))


@pytest.mark.parametrize("named", ["", "model.safetensors"])
def test_checkpoint_option_replaces_the_weights(tmp_path, clean_llama, export_cache, named):
    other = tiny_checkpoint(tmp_path, layers=2, seed=1)
    model = read_model(clean_llama, export_cache, checkpoint=str(other / named))
    assert_computes(model, plain_model(other))


@pytest.mark.parametrize("architecture", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_a_config_alone_plans_the_same_model(tmp_path, export_cache, architecture):
    folder = tiny_checkpoint(tmp_path, architecture, layers=2)
    real = read_model(folder, export_cache)
    (folder / "model.safetensors").unlink()
    planned = read_model(folder, export_cache, weightless=True)
    assert planned.functions == real.functions
    assert isinstance(planned.weights[NORM], AbsentTensor)
    with pytest.raises(InputError, match="has no weights"):
        read_model(folder, export_cache)


def run_python(code, *args, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        capture_output=True,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


READ = """
import pickle, sys
from hloflow.spec.options import Options
from hloflow.storage.cache import Cache
from hloflow.tasks.base.model import ReadRequest
from hloflow.tasks.sources.read.huggingface.reader import read
from hloflow.tasks.sources.reference.references import reference_for
from hloflow.tasks.sources.transform.pipeline import transform
options = Options(batch=2, seq_len=12, forward_only=True)
model = read(ReadRequest(sys.argv[1], options, Cache(sys.argv[2])))
model = transform(model, options)
model, _ = pickle.loads(pickle.dumps((model, reference_for(model))))
sys.stdout.buffer.write(pickle.dumps((model, {"torch", "jax", "transformers"} & set(sys.modules))))
"""


def test_the_next_fine_tune_is_read_without_a_framework(tmp_path, clean_llama, export_cache):
    first = read_model(clean_llama, export_cache)
    tuned = tiny_checkpoint(tmp_path, layers=2, seed=1)
    second, imported = pickle.loads(run_python(READ, tuned, export_cache))
    assert not imported
    assert second.functions == first.functions
    assert second.weights[NORM].checksum() != first.weights[NORM].checksum()


@pytest.mark.slow
def test_export_is_byte_identical_in_another_process(tmp_path, llama, clean_llama, export_cache):
    other, _ = pickle.loads(run_python(READ, llama, tmp_path / "cache", PYTHONHASHSEED="7"))
    assert other.functions == read_model(clean_llama, export_cache).functions


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("lm_head.weight"), r"(?s)lm_head.weight is missing.*tie_word_embeddings"),
        (without(NORM), f"{NORM} is missing"),
        (lambda t: t | {NORM: t[NORM][:5]}, rf"{NORM} .* shape \[5\], but the config needs \[32\]"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, "is int8: the checkpoint is quantised"),
        (lambda t: t | {"norm.weight": t[NORM] * 2}, f"both {NORM} and norm.weight"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(llama, export_cache, change, message):
    edit_weights(llama, change)
    with pytest.raises(InputError, match=message):
        read_model(llama, export_cache)


def test_a_missing_expert_is_refused(tmp_path, export_cache):
    folder = tiny_checkpoint(tmp_path, "mixtral", layers=1)
    edit_weights(folder, without("model.layers.0.block_sparse_moe.experts.2.w1.weight"))
    with pytest.raises(InputError, match="missing or of the wrong shape"):
        read_model(folder, export_cache)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"model_type": "lama"}, "Did you mean llama"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_size": "wide"}, "can't build a model"),
    ],
)
def test_unusable_configs_are_refused(llama, export_cache, fields, message):
    edit_json(llama / "config.json", **fields)
    with pytest.raises(InputError, match=message):
        read_model(llama, export_cache)


def test_a_config_that_is_not_json_is_refused(llama, export_cache):
    (llama / "config.json").write_text(json.dumps({"model_type": "llama"})[:-3])
    with pytest.raises(InputError, match="isn't valid JSON"):
        read_model(llama, export_cache)


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(
    tmp_path, llama, clean_llama, export_cache, monkeypatch
):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    marker = tmp_path / "ran"
    (llama / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(
        llama / "config.json", model_type="own", architectures=["OwnModel"], auto_map=auto_map
    )
    with pytest.raises(InputError, match="--trust-remote-code"):
        read_model(llama, export_cache)
    assert not marker.exists()
    model = read_model(llama, export_cache, trust_remote_code=True)
    assert marker.exists()
    assert_computes(model, plain_model(clean_llama))
