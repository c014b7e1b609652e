"""Packed weights in the rest of the product: devices, buckets, bundles as sources, and exports."""

import pytest

from hloflow.runtime import load, xla
from hloflow.runtime.targets.target import CPU, find_target
from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from tests.pipeline import convert_directly, plan_for, tree
from tests.tasks.sources.read.huggingface.quantised.fixture_files import FIXTURES

pytestmark = pytest.mark.slow

SHORT = {"forward_only": True, "seq_len": 8}


@pytest.mark.parametrize("name", ["gptq-desc-act", "nf4-double", "fp8-ragged", "mxfp4", "nvfp4"])
def test_the_codes_are_split_over_devices(name, tmp_path):
    summary = convert_directly(FIXTURES / name, tmp_path / "b", tensor_parallel=2, **SHORT)
    weights = load(tmp_path / "b").manifest.weights
    codes = [
        w for n, w in weights.items() if "_proj" in n and n.endswith(("ht.values", "j.values"))
    ]
    assert summary.validation.status == "passed" and codes
    # Blocks that run on from one row into the next are stored flat, and stay whole.
    assert all(w.split for w in codes if len(w.shape) > 1)


@pytest.mark.parametrize(("name", "codes"), [("fp8-experts", "64,32"), ("mxfp4", "64,48")])
def test_a_token_decodes_only_the_experts_that_it_chose(name, codes):
    programs = plan_for(FIXTURES / name, seq_len=16).programs
    layer = next(s for s in programs.functions["decode"].stages if s.name == "model.layers.0")
    compiled = xla.optimised_hlo(programs.portable[layer.program], CPU)
    assert f"u8[1,{codes}]" in compiled and f"f32[4,{codes}]" not in compiled


def test_bundle_is_a_source_and_takes_weights_that_are_packed_alike(s3, tmp_path, hloflow):
    for path in (FIXTURES / "awq").iterdir():
        files.write_bytes(f"{s3.url}/awq/{path.name}", path.read_bytes())
    convert_directly(f"{s3.url}/awq", tmp_path / "a", **SHORT)
    convert_directly(tmp_path / "a", tmp_path / "b", store="zarr")
    convert_directly(tmp_path / "a", tmp_path / "c", checkpoint=FIXTURES / "awq")
    assert load(tmp_path / "b").manifest.packed == load(tmp_path / "a").manifest.packed
    assert tree(tmp_path / "c", "weights") == tree(tmp_path / "a", "weights")
    with pytest.raises(InputError, match="isn't quantised in"):
        convert_directly(tmp_path / "a", tmp_path / "d", checkpoint=FIXTURES / "w8a8")
    with pytest.raises(InputError, match="--dequantize can't change"):
        convert_directly(tmp_path / "a", tmp_path / "d", dequantize=True)
    convert_directly(FIXTURES / "awq", tmp_path / "plain", dequantize=True, **SHORT)
    assert hloflow("validate", tmp_path / "b", "--against", FIXTURES / "awq").code == 0
    assert "logits: 0 apart" in hloflow("diff", tmp_path / "a", tmp_path / "plain").out
    assert hloflow("inspect", tmp_path / "a").code == 0


@pytest.mark.parametrize("to", ["stablehlo", "orbax", "savedmodel"])
def test_an_export_takes_the_parts_and_decodes_them(to, tmp_path, hloflow):
    convert_directly(FIXTURES / "w4a16-zeros", tmp_path / "b", **SHORT)
    done = hloflow(
        "export",
        tmp_path / "b",
        tmp_path / ("out.mlirbc" if to == "stablehlo" else "out"),
        "--to",
        to,
        "--json",
    )
    assert done.code == 0, done.err
    assert done.json["validation"] == "passed"


@pytest.mark.skipif(not find_target("cuda:h100").installed, reason="needs the CUDA compiler")
@pytest.mark.parametrize("name", ["awq", "fp8-blocks", "nf4-double", "mxfp4", "nvfp4"])
def test_it_compiles_for_a_gpu(name, tmp_path):
    summary = convert_directly(FIXTURES / name, tmp_path / "b", seq_len=16, target="cuda:h100")
    assert summary.validation.targets == {"cuda:h100": "compiled, not run"}
