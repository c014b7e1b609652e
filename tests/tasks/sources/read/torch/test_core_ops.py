"""Every op of core ATen that has a static shape, on PyTorch's own samples."""

import jax
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from hloflow.runtime.xla import load_on_cpu
from hloflow.tasks.sources.calling.arrays import dtype_name, to_numpy
from hloflow.tasks.sources.read.torch.lowering import graph
from hloflow.tasks.sources.read.torch.lowering.decompose import decompositions, rule_for
from tests.tasks.sources.read.torch.op_samples import core_ops, recorded_calls

RANDOM = {"rand.default", "randn.default", "randperm.default"}
BY_THE_DATA = {"nonzero.default", "_local_scalar_dense.default"}
OPS = {
    name: op
    for name, op in core_ops().items()
    if name not in {*RANDOM, *BY_THE_DATA} and not name.startswith("sym_")
}
"""A `sym_` op gives a size, which tracing with fixed shapes turns into a number."""

CALLS = 24

KEPT = {
    # A mask gives a shape that depends on the data.
    "index.Tensor": lambda x, indices: all(i is None or i.dtype != torch.bool for i in indices),
    # These two read memory past their operand's.
    "as_strided.default": lambda x, size, steps, start=0: (
        x.is_contiguous() and (start or 0) + np.dot(np.array(size) - 1, steps) < x.numel()
    ),
    "resize_.default": lambda x, size: np.prod(size) <= x.numel(),
}


def test_every_op_has_a_rule_or_a_way_down_to_one():
    assert len(OPS) > 170
    assert not [name for name, op in OPS.items() if not rule_for(op) and op not in decompositions()]


def results(op, call):
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, call)
    made = [each for each in pytree.tree_leaves(op(*args, **kwargs)) if each is not None]
    may_tie = op.__name__.startswith(("sort", "topk")) and not args[0].is_floating_point()
    return made[:1] if may_tie or op is torch.ops.aten._embedding_bag.default else made


def on_xla(op, calls):
    leaves, structure = pytree.tree_flatten(calls)
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]

    def every_call(tensors):
        given = iter(tensors)
        own = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return [t for call in pytree.tree_unflatten(own, structure) for t in results(op, call)]

    function = torch.func.functionalize(every_call) if op._schema.is_mutable else every_call
    traced = make_fx(function, tracing_mode="fake")(tensors).graph

    def main(*values):
        given = dict(zip(traced.find_nodes(op="placeholder"), values, strict=True))
        return graph.evaluate(traced, traced.output_node().args[0], given.__getitem__)

    module = graph.to_stablehlo(main, [(dtype_name(each), each.shape) for each in tensors])
    with jax.enable_x64(True):
        return load_on_cpu(module).on_host([to_numpy(each.contiguous()) for each in tensors])


@pytest.mark.slow
@pytest.mark.xdist_group("core ops")
@pytest.mark.parametrize("name", OPS)
def test_op_gives_what_pytorch_gives_on_its_samples(name):
    pytest.importorskip("expecttest")
    op, kept = OPS[name], KEPT.get(name, lambda *_: True)
    calls = [call for call in recorded_calls()[name] if kept(*call[0])]
    assert calls
    calls = calls[: CALLS // 2] + calls[CALLS // 2 :: len(calls) // CALLS * 2 or 1]
    expected = [(call, each) for call in calls for each in results(op, call)]
    for got, (call, want) in zip(on_xla(op, calls), expected, strict=True):
        want = torch.zeros_like(want) if name.startswith("empty") else want
        np.testing.assert_allclose(got, to_numpy(want), 1e-4, 1e-4, err_msg=str(call), strict=True)
