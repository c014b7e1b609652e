"""StableHLO sources of every kind, made by the tools that people make them with."""

from __future__ import annotations

import gzip
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import mlir
from hloflow.runtime.xla import load_on_cpu
from hloflow.spec.dtypes import Arrays
from hloflow.spec.options import Options
from hloflow.spec.signature import TOKEN
from hloflow.storage.cache import Cache
from hloflow.tasks.base.model import Model, ReadRequest
from hloflow.tasks.sources.read.stablehlo.reader import read
from hloflow.tasks.sources.transform.pipeline import transform
from tests.paths import ROOT

jax.config.update("jax_platforms", "cpu")

VOCABULARY, WIDTH, LAYERS = 50, 32, 4
IDS = np.random.default_rng(1).integers(0, VOCABULARY, (2, 8), dtype=np.int32)


def shared(name: str) -> Path:
    """A folder of other people's files, which lies beside the checkout where it exists."""
    folder = ROOT.parent / "shared" / name
    if not folder.is_dir():
        pytest.skip(f"{folder} isn't here")
    return folder


def parameters(dtype: Any = np.float32, layers: int = LAYERS, seed: int = 0) -> dict[str, Any]:
    """A small transformer's weights, with each kind stacked by layer."""
    random = np.random.default_rng(seed)

    def draw(*shape: int) -> Any:
        return (random.standard_normal(shape) / np.sqrt(WIDTH)).astype(dtype)

    blocks = {name: draw(layers, WIDTH, WIDTH) for name in ("q", "k", "v", "up", "down")}
    return {"embed": draw(VOCABULARY, WIDTH), "blocks": blocks, "head": draw(WIDTH, VOCABULARY)}


def _block(hidden: Any, weights: dict[str, Any]) -> Any:
    normed = hidden * jax.lax.rsqrt(jnp.mean(hidden * hidden, -1, keepdims=True) + 1e-5)
    q, k, v = (normed @ weights[name] for name in "qkv")
    hidden += jax.nn.softmax(q @ k.swapaxes(-1, -2) / WIDTH**0.5) @ v
    return hidden + jax.nn.silu(hidden @ weights["up"]) @ weights["down"]


def transformer(params: dict[str, Any], ids: Any) -> dict[str, Any]:
    """Layer after layer, each with constants of its own where `params` are NumPy arrays."""
    hidden = jnp.asarray(params["embed"])[ids]
    for layer in range(len(params["blocks"]["q"])):
        with jax.named_scope(f"layer_{layer}"):
            hidden = _block(hidden, {name: w[layer] for name, w in params["blocks"].items()})
    return {"logits": hidden @ params["head"]}


def scanned_transformer(params: dict[str, Any], ids: Any, reverse: bool = False) -> dict[str, Any]:
    hidden = jnp.asarray(params["embed"])[ids]
    hidden, _ = jax.lax.scan(
        lambda h, w: (_block(h, w), None), hidden, params["blocks"], reverse=reverse
    )
    return {"logits": hidden @ params["head"]}


def closed_over(model: Callable[..., Any], params: dict[str, Any]) -> Callable[[Any], Any]:
    """A function of `ids` alone, which exports with its weights inline."""
    return lambda ids: model(params, ids)


def text_of(function: Callable[..., Any], *arguments: Any) -> str:
    return str(jax.jit(function).lower(*arguments).as_text(debug_info=True))


def encode(text: str, kind: str) -> bytes:
    """A module in one of `ENCODINGS`, or as the portable artifact of a version like `1.0.0`."""
    if kind in _OF_TEXT:
        return _OF_TEXT[kind](text)
    with mlir.context():
        module = ir.Module.parse(text)
        if kind.startswith("resource"):
            _to_resources(module)
        if kind in ("generic", "resource-text"):
            generic = kind == "generic"
            return str(
                module.operation.get_asm(enable_debug_info=True, print_generic_op_form=generic)
            ).encode()
        if kind in ("bytecode", "resource-bytecode"):
            return mlir.to_bytecode(module)
        version = stablehlo.get_current_version() if kind == "portable" else kind
        return bytes(stablehlo.serialize_portable_artifact(module, version))


_OF_TEXT: dict[str, Callable[[str], bytes]] = {
    "text": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
}
ENCODINGS = (*_OF_TEXT, "generic", "bytecode", "portable", "resource-text", "resource-bytecode")


def _to_resources(module: Any) -> None:
    """Move f32 matrices into blobs, as torch-mlir and IREE write them."""
    for index, op in enumerate(mlir.walk(module.operation)):
        if op.name == "stablehlo.constant" and str(op.result.type).endswith("xf32>"):
            op.attributes["value"] = ir.DenseResourceElementsAttr.get_from_buffer(
                np.array(op.attributes["value"]), f"blob{index}", op.result.type, alignment=64
            )


def write_module(path: Path, function: Callable[..., Any], *arguments: Any, kind: str) -> Path:
    """`kind` is one of `ENCODINGS`, or `jax.export`."""
    if kind == "jax.export":
        path.write_bytes(jax.export.export(jax.jit(function))(*arguments).serialize())
    else:
        path.write_bytes(encode(text_of(function, *arguments), kind))
    return path


def write_pallas_tpu_kernel(path: Path) -> Path:
    """A matmul by an inline weight, then a kernel that only a TPU runs. It takes `x`."""
    from jax.experimental import pallas

    weight = np.random.default_rng(0).standard_normal((128, 128), np.float32)

    def kernel(source: Any, result: Any) -> None:
        result[...] = source[...] * 2

    def model(x: Any) -> Any:
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x @ weight)

    exporter = jax.export.export(jax.jit(model), platforms=["tpu"])
    path.write_bytes(exporter(jax.ShapeDtypeStruct((8, 128), np.float32)).serialize())
    return path


_SAVE_MODELS = """
import sys, jax, tensorflow as tf
from jax.experimental import jax2tf
from tests import exports

def save(name, function, shape=exports.IDS.shape, tracked=None):
    module = tf.Module()
    module.params = tracked
    module.f = tf.function(function, autograph=False)
    concrete = module.f.get_concrete_function(tf.TensorSpec(shape, tf.int32, name="ids"))
    tf.saved_model.save(module, f"{sys.argv[1]}/{name}", signatures=concrete)

params = exports.parameters()
variables = tf.nest.map_structure(tf.Variable, params)
tensors = tf.nest.map_structure(tf.constant, params)
scanned = jax2tf.convert(exports.scanned_transformer)
inline = exports.closed_over(exports.transformer, params)
save("variables", lambda ids: scanned(variables, ids), tracked=variables)
save("captured", lambda ids: scanned(tensors, ids))
save("inline", jax2tf.convert(inline))
save("dynamic", jax2tf.convert(inline, polymorphic_shapes=["b, 8"]), (None, 8))
save("platforms", jax2tf.convert(inline, native_serialization_platforms=["tpu", "cpu"]))
save("mixed", lambda ids: jax2tf.convert(inline)(tf.abs(ids)))
"""


def write_saved_models(folder: Path) -> Path:
    """SavedModels of `transformer(parameters(), ids)`, made by jax2tf, in sub-folders.

    They are `variables`, `captured`, `inline`, `dynamic`, `platforms`, and `mixed`, which has a
    TensorFlow op too. TensorFlow stays out of this process, whose XLA it would share.
    """
    subprocess.run([sys.executable, "-c", _SAVE_MODELS, str(folder)], cwd=ROOT, check=True)
    return folder


def read_model(source: Path, **options: Any) -> Model:
    """The source as a worker receives it: through a pickle."""
    given = {key: str(v) if isinstance(v, Path) else v for key, v in options.items()}
    request = ReadRequest(str(source), Options(**given), Cache(str(source.parent / "cache")))
    model: Model = pickle.loads(pickle.dumps(transform(read(request), request.options)))
    return model


def run_model(model: Model, **inputs: Any) -> Arrays:
    """The model's main function, uncut, on stock XLA."""
    function = next(iter(model.functions.values()))
    inputs |= {spec.name: np.zeros(0, bool) for spec in function.inputs if spec.dtype == TOKEN}
    arguments = []
    for operand in function.arguments:
        if operand.kind == "input":
            arguments.append(inputs[operand.name])
        elif operand.index is None:
            arguments.append(model.weights[operand.name].read())
        else:
            row = model.weights[operand.name].rows(operand.index, operand.index + 1)
            arguments.append(row.read())
    results = load_on_cpu(function.module).on_host(arguments)
    return {spec.name: result for spec, result in zip(function.outputs, results, strict=True)}
