"""A fault in any of our decoders is caught, even in a source that is too large to run whole."""

import contextlib
import importlib.util
import json
import math
import shutil
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, ValidationError
from hloflow.storage.checkpoints.npz import NpzTensor
from hloflow.storage.checkpoints.orbax import OrbaxTensor
from hloflow.storage.tensors.encodings import (
    BitTensor,
    DecimalTensor,
    HexTensor,
    NarrowTensor,
    SplatTensor,
)
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor
from hloflow.tasks.sources.reference import memory
from hloflow.tasks.sources.transform.cast import CastTensor
from tests import exports
from tests.ir.scan.constants import KINDS, encoded, random_bytes, returning, scanned
from tests.pipeline import convert_directly

W = np.random.default_rng(0).standard_normal((96, 96), np.float32)
X = W[:2]


@pytest.fixture(autouse=True)
def _every_source_is_large(monkeypatch, in_this_process):
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    monkeypatch.setattr(memory, "PIECE_BYTES", 1000)


@pytest.fixture
def caught(tmp_path, monkeypatch):
    """The source passes with all its weights compared, and fails once a decoder flips low bits."""

    def check(decoder, source, **options):
        summary = convert_directly(source, tmp_path / "bundle-right", **options)
        assert "piecewise" in summary.validation.reference
        honest = decoder.chunks

        def chunks(tensor):
            ours = "/bundle-" in getattr(getattr(tensor, "file", None), "url", "")
            ours = ours or tensor.dtype == "uint8"  # A TensorFlow checkpoint's table of objects.
            for chunk in honest(tensor):
                yield chunk if ours else (np.frombuffer(chunk, np.uint8) ^ 1).data

        monkeypatch.setattr(decoder, "chunks", chunks)
        monkeypatch.setattr(decoder, "read", LazyTensor.read)
        with pytest.raises(
            ValidationError, match=r"differs from the source's|decodes it otherwise"
        ):
            convert_directly(source, tmp_path / "bundle-wrong", **options)
        assert not (tmp_path / "bundle-wrong").exists()
        report = (tmp_path / "bundle-right" / "reports" / "validation.json").read_text()
        assert json.loads(report)["weights_compared"] == summary.weights

    return check


@pytest.mark.parametrize(
    ("decoder", "kind", "dtype", "options"),
    [
        (HexTensor, "text", "float32", {}),
        (HexTensor, "resource", "float32", {}),
        (HexTensor, "text", "float32", {"min_lift_bytes": 1 << 20}),
        (DecimalTensor, "list", "float32", {}),
        (RawTensor, "bytecode", "float32", {}),
        (RawTensor, "portable", "bfloat16", {}),
        (RawTensor, "resource in bytecode", "float32", {}),
        (BitTensor, "bytecode", "bool", {}),
        (NarrowTensor, "text", "int4", {}),
        (CastTensor, "text", "float32", {"dtype": "bf16"}),
    ],
)
def test_fault_in_a_decoder_of_constants_is_caught(caught, tmp_path, decoder, kind, dtype, options):
    values = (W > 0 if dtype in ("bool", "int4") else W).astype(dtypes.named(dtype).numpy)
    (tmp_path / "m").write_bytes(encoded(values.tobytes(), dtypes.named(dtype), W.shape, kind))
    caught(decoder, tmp_path / "m", **options)


def test_fault_in_the_decoder_of_splats_is_caught(caught, tmp_path):
    (tmp_path / "m").write_text(returning("dense<1.5>", "tensor<64xf32>"))
    caught(SplatTensor, tmp_path / "m", min_lift_bytes=0)


def saved(form, path, weight):
    if form == "npz":
        np.savez_compressed(path.with_suffix(".npz"), w=np.asfortranarray(weight))
        return path.with_suffix(".npz")
    if form == "orbax":
        import orbax.checkpoint

        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, {"w": weight})
    else:
        save_file({"w": weight}, path)
    return path


@pytest.mark.parametrize(
    ("decoder", "form", "dtype"),
    [
        (RawTensor, "safetensors", ml_dtypes.bfloat16),
        (RawTensor, "safetensors", ml_dtypes.float8_e4m3fn),
        (NpzTensor, "npz", np.float32),
        pytest.param(RawTensor, "s3", np.float32, marks=pytest.mark.slow),
        pytest.param(OrbaxTensor, "orbax", np.float32, marks=pytest.mark.slow),
    ],
)
def test_fault_in_a_decoder_of_checkpoints_is_caught(
    caught, tmp_path, monkeypatch, request, decoder, form, dtype
):
    with contextlib.suppress(ImportError):
        monkeypatch.setattr("hloflow.storage.checkpoints.stock_readers.BLOCK_BYTES", 4000)
    stack = W.reshape(4, 48, 48).astype(dtype)  # Larger than a piece, and taken a layer at a time.

    def layers(w, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w.astype("float32")), None), x, w)[0]

    source = exports.write_module(tmp_path / "m", layers, stack, X[:, :48], kind="text")
    (tmp_path / "in").mkdir()
    checkpoint = saved(form, tmp_path / "in" / "w", stack)
    if form == "s3":
        checkpoint = f"{request.getfixturevalue('s3').upload(tmp_path / 'in', 'in')}/w"
    caught(decoder, source, checkpoint=checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize("with_tensorflow", [True, False])
@pytest.mark.parametrize("name", ["variables", "captured"])
def test_fault_in_reading_a_saved_model_is_caught(
    caught, saved_models, monkeypatch, name, with_tensorflow
):
    if not with_tensorflow:
        monkeypatch.setitem(sys.modules, "tensorflow", None)
    caught(RawTensor, saved_models / name)


@pytest.mark.slow
def test_damaged_variable_is_refused_without_tensorflow(saved_models, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    source = shutil.copytree(saved_models / "variables", tmp_path / "m")
    [data] = (source / "variables").glob("*.data-*")
    data.write_bytes(bytes([data.read_bytes()[0] ^ 1]) + data.read_bytes()[1:])
    with pytest.raises(InputError, match="fails its checksum"):
        convert_directly(source, tmp_path / "b")


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("no tensorflow")
    return exports.write_saved_models(tmp_path_factory.mktemp("saved"))


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=lambda dtype: dtype.name)
def test_stock_parser_reads_every_type_and_encoding_in_small_blocks(dtype, tmp_path, monkeypatch):
    from hloflow.ir.scan import stock_constants

    monkeypatch.setattr(stock_constants, "BLOCK_BYTES", 992)
    shape = (97, 91) if dtype.name == "bool" else (35, 1, 33)
    data = random_bytes(dtype, math.prod(shape))
    for kind in KINDS:
        [payload] = scanned(tmp_path / "m", encoded(data, dtype, shape, kind)).payloads
        blocks = list(stock_constants.blocks(payload))
        assert len(blocks) > 1 and b"".join(block.tobytes() for block in blocks) == data, kind
