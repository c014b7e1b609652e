import math

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from hypothesis import given, settings
from hypothesis import strategies as st

from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.packing import Packing
from hloflow.storage.tensors.lazy import HeldTensor
from hloflow.storage.tensors.packed import PackedTensor, to_nibbles
from hloflow.tasks.operations.export.huggingface import compressed, schemes
from hloflow.tasks.operations.export.huggingface.outline import Outline
from hloflow.tasks.sources.calling.arrays import to_torch
from hloflow.tasks.steps.quantise.rounding import quantise
from tests.checkpoints import tiny_checkpoint
from tests.paths import ROOT
from tests.pipeline import convert_directly
from tests.tasks.operations.export.huggingface.stock import (
    QUICK,
    WIDE,
    assert_writes_as_the_bundle,
    config_of,
    exported,
    scheme_of,
)

pytestmark = pytest.mark.usefixtures("in_this_process")
slow = pytest.mark.slow
SHIPPED = ROOT / "tests/fixtures/quantised"


def packed(random, shape, code, group, dtype):
    parts = ("values", "scales", "zeros")[: 2 + (code == "uint4")]
    block = (1, min(group, shape[1]))
    packing = Packing(
        dtype=dtype, shape=shape, code=code, grid=shape, order=(0, 1), block=block, parts=parts
    )
    rows = random.normal(size=shape) * 10.0 ** random.integers(-7, 1, (shape[0], 1))
    made = quantise(rows.astype(np.float32), packing, None)
    if code != "int8":
        made["values"] = (
            to_nibbles(made["values"]) if code == "uint4" else made["values"].view("u1")
        )
    return PackedTensor(dtype, shape, packing, {n: HeldTensor.of(a) for n, a in made.items()})


_CODES = st.sampled_from(["int8", "uint4", "float8_e4m3fn"])
_GROUPS = st.sampled_from([24, 32, 64, 96, 256, 9999])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(_CODES, _GROUPS, st.integers(1, 20)), min_size=2, max_size=2),
    st.sampled_from([40, 64, 192, 256]),
    st.sampled_from(["bfloat16", "float16", "float32"]),
)
def test_fused_weights_share_a_scheme_that_the_library_unpacks_exactly(kinds, width, dtype):
    random, names = np.random.default_rng(0), ["a.gate_proj.weight", "a.up_proj.weight"]
    weights = {
        name: packed(random, (height, width), code, group, dtype)
        for name, (code, group, height) in zip(names, kinds, strict=True)
    }
    linear = {name: name.removesuffix(".weight") for name in names}
    outline = Outline(architecture="", linear=linear, head=None, converted=(), owners={}, untied=0)
    chosen = schemes.choose(weights, outline, ours=True)
    found = [each for each in chosen.values() if isinstance(each, schemes.Scheme)]
    assert len(found) in (0, 2) and len({*found}) <= 1
    whole_groups = not math.gcd(width, *(group for _, group, _ in kinds)) % 32
    assert found or not whole_groups or any(code.startswith("float8") for code, *_ in kinds)
    for tensor, scheme in zip(weights.values(), found, strict=False):
        parts = compressed.parts_of("weight", tensor, scheme)
        state = {name: to_torch(np.array(part.read())) for name, part in parts.items()}
        theirs = QuantizationScheme(targets=[], weights=scheme.settings())
        back = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, theirs)
        assert torch.equal(back["weight"], to_torch(tensor.read()))


@pytest.mark.parametrize(
    ("asked", "kind"),
    [
        ("int4", ("int", 4)),
        pytest.param("int8", ("int", 8), marks=slow),
        pytest.param("fp8", ("float", 8), marks=slow),
    ],
)
def test_stock_transformers_writes_the_bundles_text(quantised, tmp_path, asked, kind):
    made = exported(quantised(asked), tmp_path / "hf")
    assert made.validation == "passed" and "compressed-tensors" in made.checked
    assert_writes_as_the_bundle(tmp_path / "hf", quantised(asked))
    own = scheme_of(config_of(tmp_path / "hf")["quantization_config"], "model.layers.1.mlp.up_proj")
    assert (own["type"], own["num_bits"]) == kind


def test_dequantize_writes_plain_weights(quantised, tmp_path):
    exported(quantised("int4"), tmp_path / "hf", dequantize=True)
    assert "quantization_config" not in config_of(tmp_path / "hf")
    assert_writes_as_the_bundle(tmp_path / "hf", quantised("int4"))


def test_fault_in_the_packing_fails_the_export(quantised, tmp_path, monkeypatch):
    monkeypatch.setattr(compressed, "to_nibbles", lambda codes: to_nibbles(codes[..., ::-1]))
    with pytest.raises(ValidationError, match="reads back with other values"):
        exported(quantised("int4"), tmp_path / "hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["missing", "one module ignored"])
def test_wrong_quantization_config_fails_the_export(quantised, tmp_path, monkeypatch, fault):
    right = schemes.quantization_config

    def wrong(*given):
        return None if fault == "missing" else right(*given) | {"ignore": ["re:.*1.mlp.up_proj"]}

    monkeypatch.setattr(schemes, "quantization_config", wrong)
    with pytest.raises(ValidationError, match="is missing when transformers loads it"):
        exported(quantised("int4"), tmp_path / "hf")
    assert not list(tmp_path.iterdir())


@slow
@pytest.mark.parametrize(("asked", "size"), [("fp8", 32), ("int8", 16)])
def test_groups_that_vllm_lacks_are_refused_with_the_cure(wide_source, tmp_path, asked, size):
    options = {"quantize": asked, "group_size": size, "no_validate": True}
    convert_directly(wide_source, tmp_path / "b", **options, **QUICK)
    with pytest.raises(InputError, match=rf"(?s)--quantize {asked} and .*--dequantize"):
        exported(tmp_path / "b", tmp_path / "hf")
    assert exported(tmp_path / "b", tmp_path / "hf", dequantize=True).validation == "passed"


@slow
@pytest.mark.parametrize(
    ("architecture", "dtype", "options"),
    [
        *(("mixtral", "bfloat16", {"quantize": q}) for q in ("int8", "int4", "fp8", None)),
        ("qwen3-moe", "bfloat16", {"quantize": "int4"}),
        ("qwen3-moe", "bfloat16", {"quantize": "int8", "unquantized": "*.1.mlp.experts.*"}),
        ("qwen2", "float16", {"quantize": "int8", "unquantized": "*.0.self_attn.k_proj.*"}),
        ("phi3", "float32", {"quantize": "int4", "store": "zarr"}),
        ("gemma3", "float32", {"quantize": "fp8", "dtype": "bf16"}),
    ],
)
def test_other_architectures(tmp_path, architecture, dtype, options):
    sizes = WIDE | ({"moe_intermediate_size": 32} if architecture == "qwen3-moe" else {})
    source = tiny_checkpoint(tmp_path / "m", architecture, dtype=dtype, **sizes)
    convert_directly(source, tmp_path / "b", **options, **QUICK)
    plain = "experts" in options.get("unquantized", "")
    if plain:
        with pytest.raises(InputError, match="--dequantize"):
            exported(tmp_path / "b", tmp_path / "hf")
    exported(tmp_path / "b", tmp_path / "hf", dequantize=plain)
    assert_writes_as_the_bundle(tmp_path / "hf", tmp_path / "b")
    packs = bool(options["quantize"]) and not plain
    assert ("quantization_config" in config_of(tmp_path / "hf")) == packs


@slow
@pytest.mark.parametrize(
    "name", sorted(p.name for p in SHIPPED.iterdir() if (p / "config.json").exists())
)
def test_checkpoint_that_shipped_quantised_keeps_its_values(tmp_path, name):
    convert_directly(SHIPPED / name, tmp_path / "b", **QUICK)
    print(exported(tmp_path / "b", tmp_path / "hf").notes)
    assert_writes_as_the_bundle(tmp_path / "hf", tmp_path / "b", torch.tensor([[1, 7, 9]]))
    if name in ("awq", "gptq", "gptq-8", "w4a16", "w4a16-zeros", "w8a16", "w8a8"):
        assert "quantization_config" in config_of(tmp_path / "hf")
