"""However a model stacks its layers, each is a stage that reads only its own slice."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from safetensors.numpy import load_file, save_file

from hloflow.ir import mlir
from hloflow.runtime import load
from hloflow.runtime.evaluate import Run
from hloflow.runtime.xla.stock import StockXla
from hloflow.spec import dataflow
from hloflow.spec.errors import DoesNotFitError, InputError, ValidationError
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.weights import ModelWeights
from hloflow.storage.tensors.lazy import HeldTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Query
from hloflow.tasks.sources.reference import memory
from hloflow.tasks.steps.plan.programs import cut_functions
from tests import stacked
from tests.exports import read_model
from tests.pipeline import convert_directly, oracle_of, plan_for
from tests.stacked import IDS, INNER, LAYERS, PATTERNS, TOKENS, WIDTH, layer, scan

ONE_LAYER = 4 * (WIDTH + 2 * WIDTH * INNER)
NAMES = [f"layer {n}" for n in range(LAYERS)]


def cut(model):
    """Its stages that are layers, and the programs."""
    programs = cut_functions(model.functions, None, {})
    stages = [
        stage for stage in programs.functions["main"].stages if stage.name.startswith("layer")
    ]
    return stages, programs


def run_stages(model, programs, **inputs):
    function, run = programs.functions["main"], Run(inputs)
    steps = dataflow.of_stages(function, lambda n: programs.portable[function.stages[n].program])
    StockXla(Weights(model.weights), exact_rounding=False).evaluate(*steps, [run])
    return dict(zip((spec.name for spec in function.outputs), run.results, strict=True))


def largest_argument(program):
    with mlir.parsed(program) as module:
        return max(int(np.prod(a.type.shape)) for a in mlir.main_block(module).arguments)


@pytest.mark.parametrize("name", PATTERNS)
def test_each_layer_is_a_stage_of_one_program_with_its_own_slice(name, tmp_path, monkeypatch):
    source, checkpoint, params = stacked.write_pattern(tmp_path, name)
    model = read_model(source, checkpoint=checkpoint)
    stages, programs = cut(model)
    assert [stage.name for stage in stages] == NAMES and not model.notes
    assert len({stage.program for stage in stages}) == 1
    sizes = {Weights(model.weights).bytes_of(stage.arguments) for stage in stages}
    assert sizes == {ONE_LAYER // (2 if name == "cast" else 1)}
    found = run_stages(model, programs, ids=IDS)["logits"]
    np.testing.assert_allclose(found, stacked.expected(params), atol=2e-5)

    # The reference has its own cutter, and none of its pieces takes a stack either.
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    oracle, taken = oracle_of(model), []
    monkeypatch.setattr(oracle._xla, "_load", _noting(oracle._xla._load, taken))
    probes = frozenset(value for stage in stages for value in stage.makes)
    [answer] = oracle.answer([Query("main", {"ids": IDS}, False, probes)])
    np.testing.assert_allclose(answer["logits"], stacked.expected(params), atol=2e-5)
    assert probes <= answer.keys() and max(taken) == params["head"].size
    assert oracle.checksums() == {name: w.checksum() for name, w in model.weights.items()}


def _noting(load_piece, sizes):
    def noted(program, wide):
        loaded, specs = load_piece(program, wide)
        sizes.extend(int(np.prod(spec.shape)) for spec in specs)
        return loaded, specs

    return noted


def attend(x, w, cache, position):
    cache = lax.dynamic_update_slice(cache, x[0] * w["scale"], (position, 0))
    return layer(x + cache.mean(0), w), cache


def cache_as_xs(params, cache, x, position, **how):
    step = lambda x, own: attend(x, *own, position)  # noqa: E731
    return lax.scan(step, x, (params["stack"], cache), **how)


def cache_carried(write):
    def model(params, cache, x, position):
        def step(state, own):
            (x, cache), (w, n) = state, own
            cache = write(cache, n, position, x[0] * w["scale"])
            return (layer(x + cache[n].mean(0), w), cache), None

        body = lambda n, state: step(state, (jax.tree.map(lambda w: w[n], params["stack"]), n))[0]  # noqa: E731
        return lax.fori_loop(0, LAYERS, body, (x, cache))

    return model


def cache_on_axis_1(params, cache, x, position):
    x, cache = cache_as_xs(params, cache.reshape(-1, LAYERS, WIDTH).swapaxes(0, 1), x, position)
    return x, cache.swapaxes(0, 1).reshape(LAYERS, -1, WIDTH)


def cache_by_hand(params, cache, x, position):
    rows = []
    for n in range(LAYERS):
        x, row = attend(x, jax.tree.map(lambda w: w[n], params["stack"]), cache[n], position)  # noqa: B023
        rows.append(row)
    return x, jnp.stack(rows)


CACHES = {
    "scanned": cache_as_xs,
    "unroll=2": lambda *given: cache_as_xs(*given, unroll=2),
    "axis 1": cache_on_axis_1,
    "by hand": cache_by_hand,
    "updated in place": cache_carried(
        lambda cache, n, at, new: lax.dynamic_update_slice(cache, new[None], (n, at, 0))
    ),
    "scattered": cache_carried(lambda cache, n, at, new: cache.at[n, at].set(new[0])),
    "replaced by row": cache_carried(lambda cache, n, at, new: cache.at[n].set(cache[n] + new)),
}


@pytest.mark.parametrize("name", CACHES)
def test_each_layer_takes_only_its_own_row_of_a_stacked_cache(name, tmp_path):
    params, random = stacked.weights(), np.random.default_rng(2)
    cache = random.standard_normal((LAYERS, 32, WIDTH), np.float32)
    inputs = {"ids": IDS[:, :1], "cache": cache, "position": np.int32(3)}

    def step(params, ids, cache, position):
        x, cache = CACHES[name](params, cache, params["embed"][ids], position)
        return {"logits": x @ params["head"], "cache": cache}

    source, checkpoint = stacked.write(tmp_path, step, params, *inputs.values())
    stages, programs = cut(model := read_model(source, checkpoint=checkpoint))
    assert [stage.name for stage in stages] == NAMES
    [program] = {stage.program for stage in stages}
    assert largest_argument(programs.portable[program]) == cache[0].size
    probes = frozenset(value for stage in stages for value in stage.makes)
    [answer] = oracle_of(model).answer([Query("main", inputs, False, probes)])
    found = run_stages(model, programs, **inputs)
    for output, value in jax.jit(step)(params, **inputs).items():
        np.testing.assert_allclose(found[output], value, atol=2e-5)
        np.testing.assert_allclose(answer[output], value, atol=2e-5)


def test_layers_of_several_kinds_have_a_program_for_each_kind(tmp_path):
    """As DeepSeek begins with one dense layer, and as Gemma's layers take turns."""
    own = [stacked.weights(seed, count)["stack"] for seed, count in enumerate((1, 3, 3, 3))]
    params = {
        "dense_layers": own[0],
        "layers": dict(zip(("layers_0", "layers_1", "layers_2"), own[1:], strict=True)),
    }
    params |= {name: stacked.weights()[name] for name in ("embed", "head")}

    def block(x, w):
        x = layer(layer(x, w["layers_0"]), w["layers_1"])
        return x + jnp.sin(layer(x, w["layers_2"]))

    def model(params, ids):
        x = scan(params["embed"][ids], params["dense_layers"], lambda x, w: 2 * layer(x, w))
        return scan(x, params["layers"], block) @ params["head"]

    source, checkpoint = stacked.write(tmp_path, model, params, IDS)
    stages, kinds = cut(read_model(source, checkpoint=checkpoint))[0], {}
    assert [stage.name for stage in stages] == [f"layer {n}" for n in range(10)]
    assert [kinds.setdefault(s.program, len(kinds)) for s in stages] == [0, *[1, 1, 2] * 3]


def test_layers_that_use_their_own_number_are_still_one_program(tmp_path):
    def model(params, ids):
        def step(n, state):
            x = layer(state[0] / (1 + n), jax.tree.map(lambda w: w[n], params["stack"]))
            return x, state[1] + x.sum()

        x, total = lax.fori_loop(0, LAYERS, step, (params["embed"][ids], np.float32(0)))
        return {"logits": x @ params["head"] + total}

    source, checkpoint = stacked.write(tmp_path, model, params := stacked.weights(), IDS)
    stages, programs = cut(read := read_model(source, checkpoint=checkpoint))
    assert len(stages) == LAYERS and len({stage.program for stage in stages}) == 1
    found = run_stages(read, programs, ids=IDS)["logits"]
    np.testing.assert_allclose(found, jax.jit(model)(params, IDS)["logits"], atol=2e-5)


def test_reference_takes_a_large_weight_in_blocks(tmp_path, monkeypatch):
    source, checkpoint, params = stacked.write_pattern(tmp_path, "axis 1")
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    monkeypatch.setattr(memory, "PIECE_BYTES", 1000)
    oracle, taken = oracle_of(read_model(source, checkpoint=checkpoint)), []
    monkeypatch.setattr(oracle._xla, "_load", _noting(oracle._xla._load, taken))
    [answer] = oracle.answer([Query("main", {"ids": IDS}, False)])
    np.testing.assert_allclose(answer["logits"], stacked.expected(params), atol=2e-5)
    assert max(taken) <= TOKENS * stacked.VOCABULARY < params["head"].size


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacked")
    source, checkpoint, params = stacked.write_pattern(folder, "blocks")
    convert_directly(source, folder / "bundle", checkpoint=checkpoint)
    return folder, params


def test_bundle_stores_layers_first_and_shows_the_sources_shape(converted):
    folder, params = converted
    saved = load_file(folder / "weights.safetensors")["stack.up"]
    [shard] = (folder / "bundle/weights").glob("*.safetensors")
    np.testing.assert_array_equal(load_file(shard)["stack.up"], params["stack"]["up"])
    loaded = load(folder / "bundle")
    assert loaded.weights["stack.up"].shape == saved.shape
    np.testing.assert_array_equal(loaded.weights["stack.up"][3, 1], saved[3, 1])
    np.testing.assert_allclose(loaded(ids=IDS)["logits"], stacked.expected(params), atol=2e-5)


def test_bundle_takes_its_next_checkpoint_as_the_framework_saves_it(converted, tmp_path):
    _, checkpoint, params = stacked.write_pattern(tmp_path, "blocks", seed=5)
    convert_directly(converted[0] / "bundle", tmp_path / "next", checkpoint=checkpoint)
    found = load(tmp_path / "next")(ids=IDS)["logits"]
    np.testing.assert_allclose(found, stacked.expected(params), atol=2e-5)
    save_file(stacked.flat(params), tmp_path / "layers-first.safetensors")
    with pytest.raises(InputError, match=r"stack\.\w+ has the shape .* in the bundle's source"):
        other = tmp_path / "layers-first.safetensors"
        convert_directly(converted[0] / "bundle", tmp_path / "wrong", checkpoint=other)


@pytest.mark.parametrize("fault", ["stored", "wired"])
def test_two_layers_that_are_swapped_are_caught_at_the_first(fault, converted, tmp_path):
    def swap(model):
        order, function = [0, 1, 4, 3, 2, 5], model.functions["main"]
        if fault == "stored":
            swapped = HeldTensor.of(model.weights["stack.up"].read()[order])
            return replace(model, weights={**model.weights, "stack.up": swapped})
        taken = (
            a.replace(index=order[a.index]) if a.name == "stack.up" else a
            for a in function.arguments
        )
        return replace(model, functions={"main": replace(function, arguments=tuple(taken))})

    source, checkpoint = converted[0] / "model.jaxexport", converted[0] / "weights.safetensors"
    with pytest.raises(ValidationError, match="layer 2"):
        convert_directly(source, tmp_path / "bundle", checkpoint=checkpoint, tamper=swap)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"store": "zarr", "tensor_parallel": 2},
        {"quantize": "int8"},
        {"dtype": "bf16"},
        {"thorough": True},
    ],
    ids=str,
)
def test_stacked_weights_go_with_other_options(options, converted, tmp_path, monkeypatch):
    folder, params = converted
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    given = {"checkpoint": folder / "weights.safetensors", **options}
    summary = convert_directly(folder / "model.jaxexport", tmp_path / "b", **given)
    assert summary.stages == LAYERS + 2 and "piecewise" in summary.validation.reference
    weight = ModelWeights(Bundle.open(tmp_path / "b"))["stack.up"].read().astype("f4")
    np.testing.assert_allclose(weight, params["stack"]["up"], atol=0.01)


WHOLE = {
    "its trips can't be counted": lambda x, s, n: lax.fori_loop(
        0, n, lambda i, x: layer(x, jax.tree.map(lambda w: w[i], s)), x
    ),
    r"they pass through stablehlo\.multiply": lambda x, s, n: scan(
        x * n, jax.tree.map(lambda w: w * 2, s)
    ),
}


@pytest.mark.parametrize("reason", WHOLE)
def test_loop_that_stays_whole_is_named_with_its_cause_and_its_cost(reason, tmp_path):
    def model(params, ids, count):
        return WHOLE[reason](params["embed"][ids], params["stack"], count) @ params["head"]

    source, checkpoint = stacked.write(tmp_path, model, stacked.weights(), IDS, np.int32(2))
    said = rf"loop over stack\.down, stack\.scale.* because {reason}.* all 18\.4 KiB"
    projection = plan_for(source, checkpoint=checkpoint).projection
    with pytest.raises(DoesNotFitError, match=said) as refusal:
        projection.require_memory(1)
    assert "--stages" not in str(refusal.value)
    with pytest.raises(InputError, match=rf"(?s)can't split stack.* 79% of the weights.*{said}"):
        plan_for(source, checkpoint=checkpoint, tensor_parallel=2)
