"""Each fixture was written, and read back, by its format's own maker: see their `make.py`."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from hloflow.runtime import load
from hloflow.runtime.generate import session
from hloflow.spec.errors import InputError, ValidationError
from hloflow.storage.tensors import packed
from hloflow.storage.tensors.lazy import InlineTensor
from hloflow.storage.tensors.packed import packed_among
from tests.pipeline import convert_directly, oracle_of, plan_for
from tests.tasks.sources.read.huggingface.quantised.fixture_files import FIXTURES
from tests.tasks.sources.read.huggingface.running import edit_json, edit_weights, read_model

NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
DOWN = "model.layers.0.mlp.down_proj"


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def typed(name):
    """auto-round keeps scales in f16, which its readers compute in, and the rest in bf16."""
    return {"dtype": "f16"} if name in ("awq", "gptq", "gptq-8") else {}


def digest(array):
    return hashlib.sha256((array.astype("f4") + 0).tobytes()).hexdigest()[:16]


def slow_but(*quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]


@pytest.fixture
def copied(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


def edit_scheme(folder, **settings):
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=scheme | settings)


@pytest.mark.parametrize(
    "name", slow_but("awq", "fp8-ragged", "mxfp4", "nf4-double", "nvfp4", "w4a8", "w4a16-zeros")
)
def test_we_and_the_reference_decode_what_the_makers_reader_does(name, export_cache):
    model = read_model(FIXTURES / name, export_cache)
    weights = packed_among(model.weights)
    told = expected(name)
    assert {n: digest(t.as_type(told["dtype"]).read()) for n, t in weights.items()} == told[
        "weights"
    ]
    theirs = oracle_of(model).checksums()
    assert all(t.as_type("float32").checksum() == theirs[f"{n}.values"] for n, t in weights.items())


@pytest.mark.parametrize("name", slow_but("gptq-desc-act"))
def test_bundle_is_small_validates_and_generates_as_the_maker_does(name, tmp_path):
    store, told = ("safetensors", "zarr")[NAMES.index(name) % 2], expected(name)
    summary = convert_directly(
        FIXTURES / name, tmp_path / "b", seq_len=16, store=store, **typed(name)
    )
    loaded = load(tmp_path / "b")
    assert summary.validation.status == "passed"
    assert summary.weight_bytes <= 1.05 * (FIXTURES / name / "model.safetensors").stat().st_size
    assert list(session.greedy(loaded, told["prompt"], 6)) == told["generated"]
    assert {n: digest(loaded.weights[n].read()) for n in told["weights"]} == told["weights"]
    assert not any(n.endswith(".values") for n in loaded.weights)
    weight = loaded.weights[next(iter(told["weights"]))]
    for key in (2, -1, slice(1, 3), (slice(None, None, -2), 1), slice(2, 2), (..., 3), (1, 2)):
        np.testing.assert_array_equal(weight[key], weight.read()[key], strict=True)
    assert weight.parts["values"].read().itemsize == 1
    said = " ".join(loaded.manifest.notes)
    assert ("also quantises activations" in said) == (
        name in ("w8a8", "fp8-tensor", "fp8-blocks", "fp8-experts", "w4a8", "nvfp4")
        or name.startswith("modelopt")
    )
    assert ("the KV cache" in said) == (name == "fp8-tensor")


@pytest.mark.parametrize("name", slow_but())
def test_dequantised_bundle_is_a_plain_one(name, tmp_path):
    options = {"dequantize": True, "forward_only": True, "seq_len": 8, **typed(name)}
    convert_directly(FIXTURES / name, tmp_path / "b", **options)
    loaded, told = load(tmp_path / "b"), expected(name)["weights"]
    assert not loaded.manifest.packed
    assert {n: digest(loaded.bundle.weights[n].read()) for n in told} == told
    assert b"quantization_config" not in loaded.bundle.asset("config.json")


def swap_nibbles(parts):
    return {"values": parts["values"] << 4 | parts["values"] >> 4}


def zero_off_by_one(parts):
    return {"zeros": parts["zeros"] + 1}


def transposed_scale(parts):
    return {"scales": parts["scales"].T.reshape(parts["scales"].shape)}


def last_block_as_the_one_before(parts):
    return {"scales": parts["scales"][:, [0, 1, 1]]}


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gptq-desc-act", zero_off_by_one),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *(
                    (n, swap_nibbles)
                    for n in ("awq", "gptq", "mxfp4", "nf4-double", "nvfp4", "w4a16")
                ),
                *((n, zero_off_by_one) for n in ("awq", "gptq-8", "w4a16-zeros")),
                *((n, transposed_scale) for n in ("fp8-blocks", "gptq", "w4a16")),
                ("fp8-ragged", last_block_as_the_one_before),
            ]
        ),
    ],
)
def test_a_fault_in_unpacking_fails_validation(name, fault, tmp_path):
    key = next(n for n in expected(name)["weights"] if "down_proj" in n)

    def tamper(model):
        weight = model.weights[key]
        wrong = fault({path: part.read() for path, part in weight.parts.items()})
        parts = {**weight.parts, **{path: InlineTensor.of(a) for path, a in wrong.items()}}
        return replace(model, weights={**model.weights, key: replace(weight, parts=parts)})

    with pytest.raises(ValidationError, match=key):
        convert_directly(
            FIXTURES / name, tmp_path / "b", tamper=tamper, forward_only=True, seq_len=8
        )
    assert not (tmp_path / "b" / "manifest.json").exists()


@pytest.mark.slow
def test_a_fault_in_the_programs_decoding_fails_validation(tmp_path):
    """The stored parts are right, and the programs take the wrong zero from them."""

    def tamper(model):
        weights = packed_among(model.weights).items()
        return replace(
            model,
            weights=model.weights | {n: t.changed(t.packing.replace(zero=7)) for n, t in weights},
        )

    with pytest.raises(ValidationError) as failure:
        convert_directly(
            FIXTURES / "w4a16", tmp_path / "b", tamper=tamper, forward_only=True, seq_len=8
        )
    assert "is off by" in str(failure.value)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("fp8-blocks", f"{DOWN}.weight_scale_inv"),
        ("w8a8", f"{DOWN}.weight_scale"),
        ("w4a16-zeros", f"{DOWN}.weight_zero_point"),
        ("gptq", f"{DOWN}.scales"),
        ("gptq-desc-act", f"{DOWN}.g_idx"),
        ("awq", f"{DOWN}.qzeros"),
        ("nvfp4", f"{DOWN}.weight_global_scale"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale"),
        ("nf4-double", f"{DOWN}.weight.nested_absmax"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales"),
    ],
)
def test_a_part_that_is_missing_or_misshapen_is_named(name, key, copied, export_cache):
    edit_weights(folder := copied(name), lambda t: t | {key: t[key][1:].clone()})
    with pytest.raises(InputError, match=f"{key} in .* needs"):
        read_model(folder, export_cache)
    edit_weights(folder, lambda t: {k: v for k, v in t.items() if k != key})
    with pytest.raises(InputError, match=f"{key} is missing"):
        read_model(folder, export_cache)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "quantised with hqq"),
        ("gptq", {"bits": 3}, "bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"group_size": 16}, "scales in .* needs"),
        ("gptq", {"group_size": "32"}, "group_size=32"),
        ("awq", {"version": "GEMV"}, "version=gemv"),
        ("nf4", {"load_in_8bit": True}, "load_in_8bit"),
        ("w4a16", {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("w4a16", {"config_groups": 3}, "isn't as compressed-tensors writes one"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "nvfp4_awq"),
        ("fp8-blocks", {"weight_scale_semantics": "log"}, "weight_scale_semantics=log"),
        ("fp8-blocks", {"weight_block_size": [16, 16]}, "scale_inv in .* needs"),
    ],
)
def test_a_scheme_that_is_not_known_is_refused_by_name(
    name, settings, message, copied, export_cache
):
    edit_scheme(folder := copied(name), **settings)
    with pytest.raises(InputError, match=message):
        read_model(folder, export_cache)


def test_columns_that_the_config_reorders_need_their_groups(copied, export_cache):
    config = (folder := copied("w4a16")) / "config.json"
    groups = json.loads(config.read_text())["quantization_config"]["config_groups"]
    groups["group_0"]["weights"]["actorder"] = "group"
    edit_scheme(folder, config_groups=groups)
    with pytest.raises(InputError, match="weight_g_idx is missing"):
        read_model(folder, export_cache)

    def reorder(tensors):
        shapes = {k: t for k, t in tensors.items() if k.endswith("weight_shape")}
        every = {
            k: torch.arange(int(t[1]), dtype=torch.int32).flip(0) // 32 for k, t in shapes.items()
        }
        return tensors | {key.replace("_shape", "_g_idx"): groups for key, groups in every.items()}

    edit_weights(folder, reorder)
    model, name = read_model(folder, export_cache), f"{DOWN}.weight"
    ours = model.weights[name].as_type("float32").checksum()
    assert ours == oracle_of(model).checksums()[f"{name}.values"]
    assert digest(model.weights[name].read()) != expected("w4a16")["weights"][name]


@pytest.mark.parametrize("name", ["gptq", "w8a8", "fp8-blocks"])
def test_codes_are_never_read_as_plain_numbers(name, copied, export_cache):
    edit_json((folder := copied(name)) / "config.json", quantization_config=None)
    with pytest.raises(InputError, match="quantised"):
        read_model(folder, export_cache)


@pytest.mark.parametrize(
    ("name", "key", "bits"),
    [
        ("fp8-blocks", f"{DOWN}.weight", 0xFF),
        ("fp8-blocks", f"{DOWN}.weight_scale_inv", 0xFF),
        ("gptq-desc-act", f"{DOWN}.g_idx", 3),
        ("nvfp4", f"{DOWN}.weight_scale", 0xFF),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales", 0xFF),
    ],
)
def test_a_number_with_no_meaning_is_refused(name, key, bits, copied, export_cache):
    def spoil(tensors):
        tensors[key].view(torch.uint8).view(-1)[:4] = bits
        return tensors

    edit_weights(folder := copied(name), spoil)
    with pytest.raises(InputError, match=r"down_proj\S* holds"):
        for part in packed.as_parts(read_model(folder, export_cache).weights).values():
            part.checksum()


@pytest.mark.parametrize("name", slow_but())
def test_a_plan_from_the_config_alone_has_the_true_size(name, copied):
    options = {"forward_only": True, "seq_len": 8, "target": "none"}
    true = plan_for(folder := copied(name), **options)
    (folder / "model.safetensors").unlink()
    assert plan_for(folder, **options).weight_bytes == pytest.approx(true.weight_bytes, rel=0.06)
