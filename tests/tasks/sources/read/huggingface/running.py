"""Runs what the reader made, and plain transformers beside it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hloflow.ir import mlir
from hloflow.ir.rewrite.retype import widen
from hloflow.runtime.xla import load_on_cpu
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.options import Options
from hloflow.storage.cache import Cache
from hloflow.storage.tensors.lazy import HeldTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Function, Model, Query, ReadRequest
from hloflow.tasks.sources.read.huggingface.reader import read
from hloflow.tasks.sources.transform.pipeline import transform
from tests.pipeline import oracle_of


def read_model(
    source: Path | str, cache: Path, *, weightless: bool = False, **options: Any
) -> Model:
    chosen = Options(**{"batch": 2, "seq_len": 12, "forward_only": True, **options})
    return transform(read(ReadRequest(str(source), chosen, Cache(str(cache)), weightless)), chosen)


def example_inputs(model: Model, seed: int = 0) -> Arrays:
    """Seeded inputs. The first sequence is padded on the left, and the last on the right."""
    random, inputs = np.random.default_rng(seed), {}
    for spec in model.functions["forward"].inputs:
        if spec.mask:
            inputs[spec.name] = np.ones(spec.shape, spec.dtype)
            inputs[spec.name][0, :2] = inputs[spec.name][-1, -3:] = 0
        elif spec.limit:
            inputs[spec.name] = random.integers(spec.limit, size=spec.shape)
        else:
            inputs[spec.name] = random.normal(size=spec.shape).astype(
                dtypes.named(spec.dtype).numpy
            )
    return inputs


def run_function(
    function: Function, inputs: Arrays, weights: Arrays, *, wide: bool = False
) -> Arrays:
    """Outputs and probes by name; with `wide`, of the program widened to f32."""
    module, held = function.module, Weights({n: HeldTensor.of(w) for n, w in weights.items()})
    values = [inputs[a.name] if a.kind == "input" else held.read(a) for a in function.arguments]
    if wide:
        with mlir.context():
            parsed = mlir.parse(module)
            widen(parsed)
            module = mlir.to_bytecode(parsed)
        values = [v.astype("f4") if v.dtype.name in dtypes.HALF_PRECISION else v for v in values]
    names = [*(spec.name for spec in function.outputs), *function.probes]
    return dict(zip(names, load_on_cpu(module).on_host(values), strict=True))


def run(model: Model, inputs: Arrays, *, wide: bool = False) -> Arrays:
    weights = {name: tensor.read() for name, tensor in model.weights.items()}
    return run_function(model.functions["forward"], inputs, weights, wide=wide)


def ask(model: Model, inputs: Arrays, *, wide: bool) -> Arrays:
    probes = frozenset(model.functions["forward"].probes)
    return oracle_of(model).answer([Query("forward", inputs, wide, probes)])[0]


def plain_model(folder: Path | str, dtype: str = "float32") -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0]).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def plain_output(model: Any, inputs: Arrays) -> Array:
    """The first output of a transformers model, in f32."""
    import torch

    given = {
        name: torch.tensor(array) if array.dtype == np.int64 else torch.tensor(array.astype("f4"))
        for name, array in inputs.items()
    }
    with torch.no_grad():
        return model(**given)[0].float().numpy()


def worst_token(actual: Array, expected: Array) -> float:
    """The largest relative L2 error of any one vector along the last axis."""
    actual, expected = actual.astype("f8"), expected.astype("f8")
    sizes = np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    return float((np.linalg.norm(actual - expected, axis=-1) / sizes).max())


def assert_agrees_with_reference(model: Model, bound: float = 1e-5) -> None:
    """Every output and probe in f32, through the whole depth, and every weight's bytes."""
    inputs = example_inputs(model)
    actual, expected = run(model, inputs, wide=True), ask(model, inputs, wide=True)
    assert actual.keys() == expected.keys()
    errors = {name: worst_token(actual[name], expected[name]) for name in actual}
    assert all(error < bound for error in errors.values()), errors
    for name, checksum in oracle_of(model).checksums().items():
        assert model.weights[name].checksum() == checksum, name


def assert_computes(model: Model, plain: Any) -> None:
    """The program gives what a loaded transformers model does, and so does the reference."""
    inputs = example_inputs(model)
    actual = next(iter(run(model, inputs, wide=True).values()))
    assert worst_token(actual, plain_output(plain, inputs)) < 1e-5
    assert_agrees_with_reference(model)


def edit_json(path: Path, **fields: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    from safetensors.torch import load, save_file

    path = folder / "model.safetensors"
    save_file(change(load(path.read_bytes())), path, {"format": "pt"})
