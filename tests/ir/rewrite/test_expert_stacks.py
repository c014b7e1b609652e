"""Experts that are stored one by one, which a program takes as one stack."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloflow.ir import mlir
from hloflow.ir.rewrite import expert_stacks, packed_arguments, routing
from hloflow.runtime import load, xla
from hloflow.runtime.targets.target import CPU
from hloflow.spec.errors import IntegrityError
from hloflow.spec.packing import part_name
from hloflow.spec.wiring import Operand, Stage, StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.tensors.packed import as_parts
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.steps.plan.estimate import estimate
from hloflow.tasks.steps.plan.programs import _with_parts
from tests.checkpoints import tiny_checkpoint
from tests.ir.rewrite.programs import CODES, mixture, normal, random_weight
from tests.pipeline import convert_directly, plan_for

slow = pytest.mark.slow
EXPERTS = "model.layers.0.block_sparse_moe.experts"


@st.composite
def packed_experts(draw):
    """Four that are packed alike, as matrices or, as bitsandbytes does, as one long row."""
    shape = draw(st.sampled_from([(6, 8), (5, 7), (48,)]))
    block = tuple(draw(st.integers(2, size)) for size in shape)
    extras = draw(st.sets(st.sampled_from(["zeros", "book", "groups"][: 2 + (len(shape) > 1)])))
    code, turned = draw(st.sampled_from(CODES)), draw(st.booleans())
    made = [random_weight(shape, code, block, extras, seed)[0] for seed in range(4)]
    if len(shape) == 1:
        made = [w.changed(w.packing.replace(shape=(6, 8), order=(0, 1))) for w in made]
    return [w.changed(w.packing.transposed()) if turned else w for w in made]


def through_every_form(experts, tokens):
    packed = {f"w{n}": weight for n, weight in enumerate(experts)}
    whole = np.stack([weight.read() for weight in experts])
    inputs = {
        "x": normal(tokens, whole.shape[2]),
        "ids": np.arange(2 * tokens, dtype="i4").reshape(-1, 2) % 3,
    }
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(lambda x, ids, w: mixture(x, w, ids, jnp.negative))
        wanted, text = traced(*inputs.values(), whole), traced.lower(*inputs.values(), whole)
    taken = [Operand(kind="input", name=name) for name in inputs]
    taken.append(Operand(kind="weight", name="w{}", count=len(experts)))
    stage = Stage(name="layer", program="plain", arguments=tuple(taken), outputs=())
    programs = {"plain": text.as_text().encode()}
    function = StagedFunction(inputs=(), outputs=(), stages=(stage,), results=())
    function, weights = _with_parts(function, packed, programs), Weights(as_parts(packed))

    def check(stage, program, stock):
        given = [inputs[a.name] if a.kind == "input" else weights.read(a) for a in stage.arguments]
        [made] = xla.load_on_cpu(program, stock=stock).on_host(given)
        np.testing.assert_allclose(made, wanted, atol=1e-5 * np.abs(wanted).max())

    [stage], [apart] = function.stages, expert_stacks.taken_apart(function, programs).stages
    with mlir.parsed(programs[stage.program]) as module:
        packed_arguments.spell_out(module)  # As tensor parallelism leaves it.
        spelt = mlir.to_bytecode(module)
    check(stage, programs[stage.program], stock=True)
    check(apart, programs[apart.program], stock=True)
    assert {a.name for a in apart.weights.values()} == set(weights)
    with mlir.parsed(programs[apart.program]) as module:
        joined = [
            mlir.shape_of(op.result) for op in mlir.find(module.operation, "stablehlo.concatenate")
        ]
        assert joined == [[len(experts), tokens, whole.shape[1]]]
    stacks = {at: 2 / len(experts) for at, a in stage.weights.items() if a.count}
    assert routing.chosen_shares(programs[stage.program]) == stacks
    for program in (programs[stage.program], spelt)[: 1 + (stage != apart)]:
        check(stage, program, stock=False)
        sizes = ",".join(map(str, whole.shape))
        assert f"f32[{sizes}]" not in (hlo := xla.optimised_hlo(program, CPU)) and "while(" in hlo
    return stage


@slow
@settings(max_examples=60)
@given(packed_experts(), st.sampled_from([1, 9]))
def test_any_packing_is_stacked_and_only_the_chosen_are_decoded(experts, tokens):
    stage = through_every_form(experts, tokens)
    assert [a.name for a in stage.weights.values()] == [
        part_name("w{}", path) for path in experts[0].parts
    ]


def test_experts_that_are_packed_in_different_ways_are_taken_one_by_one():
    experts = [random_weight((6, 8), code, (1, 4))[0] for code in CODES[:4]]
    assert not any(a.count for a in through_every_form(experts, 1).arguments)


@slow
@pytest.mark.parametrize(
    "options", [{}, {"quantize": "int4"}, {"quantize": "int8", "tensor_parallel": 2}]
)
def test_programs_and_wiring_do_not_grow_with_the_experts(options, tmp_path):
    def sizes(count):
        source = tiny_checkpoint(
            tmp_path / str(count), "mixtral", layers=1, num_local_experts=count
        )
        made = plan_for(source, seq_len=128, **options).programs
        [stage] = (s for s in made.functions["prefill"].stages if s.name == "model.layers.0")
        hlo = xla.optimised_hlo(made.portable[stage.program], CPU)
        assert not re.search(rf"f32\[{count},128,(24|48|96)\]", hlo), "every expert is computed"
        return len(made.portable[stage.program]), len(stage.model_dump_json()), hlo.count(" = ")

    few, many = sizes(20), sizes(200)
    assert many[0] < 1.02 * few[0] and many[1] < 1.02 * few[1] and many[2] < 1.15 * few[2]


@slow
def test_plan_counts_the_time_of_the_chosen_experts_only(tmp_path):
    def seconds(chosen):
        source = tiny_checkpoint(tmp_path / str(chosen), "mixtral", num_experts_per_tok=chosen)
        plan = plan_for(source, seq_len=128)
        heavy = {name: replace(t, shape=(100_000, *t.shape)) for name, t in plan.weights.items()}
        return estimate(replace(plan, weights=heavy), 2).seconds

    assert seconds(1) < seconds(3)


@slow
@pytest.mark.parametrize(
    ("options", "mapped"), [({}, True), ({"shard_size": 20_000}, False), ({"store": "zarr"}, False)]
)
def test_a_stack_is_read_from_any_store_and_its_damaged_expert_is_named(options, mapped, tmp_path):
    source = tiny_checkpoint(tmp_path / "m", "mixtral", layers=1)
    convert_directly(source, tmp_path / "b", seq_len=8, forward_only=True, **options)
    bundle, stack = (
        Bundle.open(tmp_path / "b"),
        Operand(kind="weight", name=EXPERTS + ".{}.w2.weight", count=4),
    )
    assert stack in bundle.manifest.main.stages[1].arguments
    read = bundle.weights.read(stack)
    np.testing.assert_array_equal(read, [load(tmp_path / "b").weights[n] for n in stack.names])
    assert read.flags.writeable != mapped
    if (record := bundle.manifest.weights[stack.names[2]]).offset:
        with Path(bundle.root, record.path).open("r+b") as file:
            file.seek(record.offset + 5)
            file.write(b"\xff\x01")
        with pytest.raises(IntegrityError) as caught:
            Bundle.open(tmp_path / "b").weights.read(stack)
        assert caught.value.details["first_failure"] == stack.names[2]


@slow
@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}, {"tensor_parallel": 2}])
def test_an_export_takes_each_expert_by_its_name(options, hloflow, tmp_path):
    source = tiny_checkpoint(tmp_path / "m", "mixtral", layers=1)
    convert_directly(source, tmp_path / "b", seq_len=8, forward_only=True, **options)
    asked = "--to", "stablehlo", "--weights", "arguments"
    assert hloflow("export", tmp_path / "b", tmp_path / "model.mlir", *asked).code == 0
    text = (tmp_path / "model.mlir").read_text()
    named = set(re.findall(r'jax.arg_info = "([^"]+)"', text))
    assert named == {"input_ids", "attention_mask", *load(tmp_path / "b").manifest.weights}
    assert "tensor<4x48x32x" not in text
