"""Loops over stacked weights are unrolled, and the reference reports every value in them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from benchmarks.export_files import SIZES, write_export
from hloflow.ir import edits, mlir
from hloflow.spec.dtypes import Arrays
from hloflow.spec.signature import TensorSpec
from hloflow.tasks.base.model import Model, Query
from hloflow.tasks.sources.reference import memory
from hloflow.tasks.sources.reference.references import reference_for
from tests import exports
from tests.exports import IDS, read_model, run_model
from tests.pipeline import oracle_of

STACK = np.random.default_rng(0).standard_normal((5, 16, 16), np.float32) / 4
X = STACK[0, 0]


def step(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.tanh(x @ weight), x.sum()


def by_hand(x: jax.Array) -> jax.Array:
    for layer in range(len(STACK)):
        x = step(x, jnp.asarray(STACK)[layer])[0]
    return x


LOOPS: dict[str, Callable[[jax.Array], object]] = {
    "scan": lambda x: jax.lax.scan(step, x, STACK)[0],
    "reverse": lambda x: jax.lax.scan(step, x, STACK, reverse=True)[0],
    "collecting": lambda x: jax.lax.scan(step, x, STACK, reverse=True),
    "fori": lambda x: jax.lax.fori_loop(0, 5, lambda i, x: step(x, jnp.asarray(STACK)[i])[0], x),
    "converted": lambda x: jax.lax.scan(step, x, jnp.asarray(STACK.astype("f2")).astype("f4"))[0],
    "by hand": by_hand,
}


def every_value(model: Model, **inputs: np.ndarray) -> Arrays:
    """What each op of the function that ships computes, by its probe."""
    function = model.functions["main"]
    with mlir.context():
        module = mlir.parse(function.module)
        main = mlir.functions(module)["main"]
        *ops, last = mlir.operations(mlir.body(main))
        values = {
            f"{op.attributes['hloflow.probe'].value}#{index}": value
            for op in ops
            if edits.PROBE in op.attributes
            for index, value in enumerate(op.results)
        }
        assert all(edits.PROBE in op.attributes for op in mlir.find(main, "stablehlo.tanh"))
        edits.insert(last, "func.return", [], list(values.values()))
        last.erase()
        edits.refresh_signature(main, results=[])
        outputs = tuple(TensorSpec(name=name, dtype="", shape=()) for name in values)
        shown = replace(function, module=mlir.to_bytecode(module), outputs=outputs)
    return run_model(replace(model, functions={"main": shown}), **inputs)


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "text") for name in LOOPS), ("collecting", "jax.export")]
)
def test_each_iteration_takes_its_own_slice_and_is_reported(
    name: str, kind: str, tmp_path: Path
) -> None:
    path = exports.write_module(tmp_path / "m", LOOPS[name], X, kind=kind)
    model = read_model(path, min_lift_bytes=0)
    (stack,) = (key for key, weight in model.weights.items() if weight.shape == STACK.shape)
    rows = [operand.index for operand in model.functions["main"].arguments if operand.name == stack]
    assert sorted(rows) == [0, 1, 2, 3, 4]
    expected = jax.tree.leaves(jax.jit(LOOPS[name])(X))
    for ours, theirs in zip(run_model(model, x=X).values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    values = every_value(model, x=X)
    (answer,) = oracle_of(model).answer([Query("main", {"x": X}, False, frozenset(values))])
    for probe, value in values.items():
        np.testing.assert_allclose(answer[probe], value, atol=1e-5, err_msg=probe)


def test_iterations_are_the_same_op_for_op(tmp_path: Path) -> None:
    model = read_model(exports.write_module(tmp_path / "m", LOOPS["collecting"], X, kind="text"))
    iterations: dict[str, list[object]] = {}
    with mlir.context():
        module = mlir.parse(model.functions["main"].module)
        main = mlir.functions(module)["main"]
        for op in mlir.operations(mlir.body(main))[:-1]:
            _, *place = edits.trip_of(op).split(".")
            attributes = [
                str(op.attributes[key]) for key in op.attributes if key not in edits.MARKS
            ]
            if place:
                iterations.setdefault(place[0], []).append((op.name, attributes))
    assert len(iterations) == 5 and all(ops == iterations["0"] for ops in iterations.values())


@pytest.mark.parametrize(
    "loop",
    [
        lambda x, n: jax.lax.scan(lambda x, w: (x + w, None), x * n, np.tile(STACK[0], (40, 1)))[0],
        lambda x, n: jax.lax.fori_loop(0, n, lambda i, x: step(x, jnp.asarray(STACK)[i])[0], x),
    ],
    ids=["many steps over little", "trips not known"],
)
def test_other_loops_are_left_alone(loop: Callable[..., jax.Array], tmp_path: Path) -> None:
    model = read_model(exports.write_module(tmp_path / "m", loop, X, 3, kind="text"))
    assert all(operand.index is None for operand in model.functions["main"].arguments)
    np.testing.assert_allclose(run_model(model, x=X, n=np.int32(3))["out0"], loop(X, 3), atol=1e-4)


def test_wide_answer_is_the_model_in_f32(tmp_path: Path) -> None:
    params = exports.parameters(ml_dtypes.bfloat16, layers=2)
    model = exports.closed_over(
        lambda p, ids: jnp.tanh(jnp.asarray(p["embed"])[ids] @ p["head"]), params
    )
    read = read_model(exports.write_module(tmp_path / "m", model, IDS, kind="text"))
    narrow, wide = oracle_of(read).answer([Query("main", {"ids": IDS}, w) for w in (False, True)])
    assert narrow["out0"].tobytes() == np.asarray(jax.jit(model)(IDS)).tobytes()
    exact = np.tanh(params["embed"].astype("f4")[IDS] @ params["head"].astype("f4"))
    np.testing.assert_allclose(wide["out0"], exact, atol=1e-6)


def test_function_that_reads_bits_has_no_wide_answer(tmp_path: Path) -> None:
    x = X.astype(np.float16)
    path = exports.write_module(tmp_path / "m", lambda x: x.view(jnp.uint16), x, kind="text")
    assert oracle_of(read_model(path)).answer([Query("main", {"x": x}, wide=True)]) == [{}]


def test_reference_reports_a_value_from_inside_a_loop(tmp_path: Path) -> None:
    model = read_model(exports.write_module(tmp_path / "m", LOOPS["scan"], X, kind="text"))
    third = jax.lax.scan(step, X, STACK[:3])[0]
    values = every_value(model, x=X).items()
    (probe,) = (p for p, v in values if v.shape == X.shape and np.allclose(v, third, atol=1e-6))
    query = Query("main", {"x": X}, False, frozenset([probe]))
    (answer,) = oracle_of(model).answer([query])
    np.testing.assert_allclose(answer[probe], third, atol=1e-5)
    np.testing.assert_allclose(answer["out0"], jax.lax.scan(step, X, STACK)[0], atol=1e-5)


@pytest.mark.parametrize("scanned", [False, True])
def test_piecewise_reference_agrees_with_the_whole(
    scanned: bool, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    size = replace(SIZES["tiny"], layers=2)
    model = read_model(write_export(tmp_path / "m", size, scanned=scanned))
    as_text = read_model(write_export(tmp_path / "text", size, scanned=scanned, text=True))
    assert oracle_of(model).checksums() == {n: w.checksum() for n, w in as_text.weights.items()}
    queries = [Query("main", {"input_ids": IDS.reshape(1, -1)}, wide=True)]
    (whole,) = oracle_of(model).answer(queries)
    assert "untouched" in reference_for(model).description
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    monkeypatch.setattr(memory, "PIECE_BYTES", 50_000)
    (pieces,) = oracle_of(model).answer(queries)
    assert "piecewise" in reference_for(model).description
    np.testing.assert_allclose(pieces["logits"], whole["logits"], atol=2e-5)
