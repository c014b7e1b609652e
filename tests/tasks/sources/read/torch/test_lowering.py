"""Each case is an `nn.Module` of one expression, run by PyTorch and by XLA."""

from __future__ import annotations

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hloflow.ir import mlir
from hloflow.spec.errors import InputError
from hloflow.tasks.sources.calling.arrays import to_numpy
from hloflow.tasks.sources.calling.layers import named_outputs
from hloflow.tasks.sources.read.torch.exporter import Binding, lower, spec_of, trace
from tests.tasks.sources.read.huggingface.running import run_function


class Expression(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y, i):
        return self.function(x, y, i)


def written_through_a_view(x, y, i):
    z = x * 2
    z[:, 1:3] += y[:, :2]
    z[0, 0] = 7
    z[..., ::2] = y[..., :3]
    z[x > 1] = 0.5
    return z


def changed_after_it_is_viewed(x, y, i):
    z = x * 2
    view = z.transpose(0, 1)
    z /= 3
    return view + 1


def changed_where_nothing_else_sees(x, y, i):
    z = x.abs() + 1
    z /= z.sum(-1, keepdim=True)
    return z


def without_gradients_or_autocast(x, y, i):
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return x * y


UNARY = [
    *("abs", "atan", "asinh", "ceil", "cos", "cosh", "erf", "erfc"),
    *("exp", "exp2", "expm1", "floor", "neg", "relu", "round", "sigmoid"),
    *("sign", "sin", "sinh", "tanh", "trunc", "square", "isnan", "isinf"),
    *("isfinite", "signbit", "logical_not", "frac"),
]
POSITIVE = [
    *("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal", "acos"),
    *("asin", "atanh", "tan", "erfinv", "lgamma"),
]
BINARY = [
    *("add", "sub", "mul", "div", "maximum", "minimum", "fmax", "fmin"),
    *("atan2", "remainder", "fmod", "hypot", "copysign", "logaddexp", "eq", "ne"),
    *("lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"),
]
ACTIVATIONS = [
    *("gelu", "silu", "mish", "elu", "selu", "leaky_relu", "hardtanh", "hardswish"),
    *("hardsigmoid", "relu6", "softplus", "logsigmoid", "glu", "normalize"),
]

# x and y are floats of shape (2, 4, 5, 6), and i holds integers from 0 to 3 in that shape.
CASES = {
    "unary": lambda x, y, i: [getattr(torch, name)(x) for name in UNARY],
    "positive": lambda x, y, i: [getattr(torch, name)(x.sigmoid()) for name in POSITIVE],
    "binary": lambda x, y, i: [getattr(torch, name)(x, y[0]) for name in BINARY],
    "activations": lambda x, y, i: [
        *(getattr(F, name)(x) for name in ACTIVATIONS),
        F.gelu(x, approximate="tanh"),
    ],
    "scalars": lambda x, y, i: [
        *(1 - x, 2 / y, x**3, x.abs() ** 0.3, 2**x, x.abs() ** -0.5, torch.add(x, y, alpha=2)),
        *(x.clamp(-0.5, 0.5), x.clamp(min=y), torch.where(x > 0, x, -1.0), x.lerp(y, 0.3)),
        *(x.masked_fill(i == 1, float("-inf")), torch.nan_to_num(x.log())),
    ],
    "integers": lambda x, y, i: [
        *((i - 2) // 3, (i - 2) % 3, torch.div(i - 2, 3, rounding_mode="trunc"), i / 2, i**2),
        *(i & 1, i | 4, i ^ 3, ~i, i << 2, i >> 1, i > 1.5, i * x, (x * 3).long(), x.bool()),
        *((i > 1) + (x > 0), (i > 1) * (x > 0), (i > 1).sum(1), F.one_hot(i, 4), i.int() + i),
    ],
    "views": lambda x, y, i: [
        *(x.permute(3, 0, -2, 1).reshape(6, -1), x[:, 1:, ::2, -3:], x[1, :, -1], x[:, 3:1]),
        *(x[:, :1].expand(3, 2, 4, 5, 6), x.repeat(2, 1, 2, 1, 1), x.flip(1, -1), x.roll(2, 3)),
        *(*x.chunk(2, -1), *x.unbind(0), torch.stack([x, y], 2), torch.cat([x, i], -1)),
        *(x.diagonal(1, 2, 3), x.unfold(3, 3, 2), x.as_strided((3, 4), (5, 2), 1), x.tril()),
        *(x.repeat_interleave(2, 1), F.pixel_shuffle(x, 2), torch.cat([torch.empty(0), x], 1)),
    ],
    "padding": lambda x, y, i: [
        F.pad(x, (1, -2, 0, 3), value=2.5),
        *(F.pad(x, (1, 2, 2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "factories": lambda x, y, i: [
        *(torch.arange(5), torch.arange(9, 1, -2), torch.arange(0, 1, 0.15), torch.eye(3)),
        *(torch.linspace(0, 1, 7), x.new_ones(3), torch.full_like(i, 3), torch.zeros_like(x)),
        x * torch.tensor([1.0, 2, 3, 4, 5, 6]),
    ],
    "reads": lambda x, y, i: [
        *(x[:, i[0, 0] - 2], x[i[0, 0] % 2, :, i[1, 1]], x.gather(2, i[:1, :3])),
        *(x.index_select(-1, i[0, 0, 0]), F.embedding(i, x[0, 0])),
        torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0])),
    ],
    "writes": lambda x, y, i: [
        *(x.scatter(3, y.argsort(3)[..., :2], y), x.scatter(1, i[:, :1], 3.0)),
        *(x.scatter_add(2, i, y), x.index_add(3, i[0, 0, 0], y), x.masked_scatter(i > 1, y)),
        x.index_copy(1, torch.tensor([2, 0]), y[:, :2]),
        *(
            x.scatter_reduce(2, i, y, how, include_self=included)
            for how in ("sum", "prod", "mean", "amax", "amin")
            for included in (True, False)
        ),
    ],
    "reductions": lambda x, y, i: [
        *(x.sum(), x.sum((1, -1), keepdim=True), x.mean(1), x.mean(), x.prod(2), x.amax((0, 1))),
        *(x.max(), *x.max(1), *i.min(-1, keepdim=True), x.argmax(), x.argmin(2), x.cumsum(1)),
        *(x.cumprod(-1), (x > 1).any(1), (x > -1).all(-1), x.var(1), x.std((1, 2), correction=0)),
        *(x.norm(dim=1), x.norm(1, -1), x.logsumexp(2), x.softmax(1), x.log_softmax(-1)),
    ],
    "sorting": lambda x, y, i: [
        *(*x.sort(1), *i.sort(descending=True, stable=True)),
        *(*x.topk(2), *x.topk(3, 2, largest=False)),
    ],
    "norms": lambda x, y, i: [
        *(F.layer_norm(x, (5, 6), y[0, 0], y[1, 1]), F.layer_norm(x, (6,)), F.rms_norm(x, (6,))),
        *(F.group_norm(x, 2, y[0, :, 0, 0], y[1, :, 0, 0]), F.instance_norm(x)),
        F.batch_norm(x, y[0, :, 0, 0], y[0, :, 1, 0].exp(), y[1, :, 0, 0], y[1, :, 1, 0]),
    ],
    "products": lambda x, y, i: [
        *(x @ y.mT, x @ y[0, :1].mT, x @ y[0, 0].T, x @ y[0, 0, 0], x[0, 0, 0] @ y.mT),
        *(F.linear(x, y[0, 0], y[1, 0, :, 0]), torch.einsum("bhqd,bhkd->bqk", x, y)),
        torch.addmm(x[0, 0, 0, :5], x[0, 0], y[0, 0].T, beta=2, alpha=3),
        torch.baddbmm(x[0, ..., :5], x[0], y[0].mT, beta=0),
        F.scaled_dot_product_attention(x, y, y * 2, is_causal=True),
    ],
    "convolutions": lambda x, y, i: [
        F.conv2d(x, y[..., :2, :3], y[:, 0, 0, 0], (2, 1), (1, 2), (1, 2)),
        F.conv1d(x[0], y[0, :, :1, :2].repeat(5, 1, 1), groups=5, padding="same"),
        F.conv_transpose2d(x, y.transpose(0, 1)[..., :3, :2], None, 2, 1, 1, groups=2),
    ],
    "pooling": lambda x, y, i: [
        *(F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)),
        *(F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
        *(F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool2d(x, 1), F.avg_pool1d(x[0], 2)),
        *(F.max_pool1d(x[0], 2), F.max_pool3d(x, 2), F.avg_pool3d(x, 2), F.unfold(x, 2)),
    ],
    "resizing": lambda x, y, i: [
        *(F.interpolate(x, (7, 9), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.grid_sample(x, y[..., :2].tanh(), align_corners=False),
    ],
    "complex": lambda x, y, i: torch.view_as_real(
        torch.view_as_complex(x.view(2, 4, 5, 3, 2)) * torch.polar(y[..., :3].abs(), y[..., 3:])
    ),
    "written through a view": written_through_a_view,
    "changed after it is viewed": changed_after_it_is_viewed,
    "changed where nothing else sees": changed_where_nothing_else_sees,
    "without gradients or autocast": without_gradients_or_autocast,
}


def tensors(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 2, 4, 5, 6, generator=generator).to(dtype)
    return {"x": x, "y": y, "i": torch.randint(4, x.shape, generator=generator)}


def exported(module, inputs):
    state = module.state_dict()
    specs = [spec_of(name, tensor) for name, tensor in inputs.items()]
    traced = trace(module, specs, lambda module, given: named_outputs(module(**given)))
    return lower(traced, lambda names: {n: Binding((spec_of(n, state[n]),)) for n in names})


def on_xla(expression, inputs, *, wide=False):
    function = exported(Expression(expression), inputs)
    arrays = {name: to_numpy(tensor) for name, tensor in inputs.items()}
    return list(run_function(function, arrays, {}, wide=wide).values())


SLOW = ("resizing", "pooling", "padding", "activations", "writes", "integers", "positive")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow if case in SLOW else ()) for case in CASES]
)
def test_ops_give_what_pytorch_gives(case):
    expected = torch.utils._pytree.tree_leaves(CASES[case](**tensors()))
    for index, (got, want) in enumerate(zip(on_xla(CASES[case], tensors()), expected, strict=True)):
        np.testing.assert_allclose(got, want.numpy(), 1e-5, 1e-5, err_msg=f"#{index}", strict=True)


def replacing_rows(change, rank=2):
    def expression(x, y, i):
        first = x[(..., *[0] * (4 - rank))]
        mask, z = first > first.mean(), y.clone()
        z[mask] = change(x[mask], y)
        return z

    return expression


@pytest.mark.parametrize(
    ("change", "rank"),
    [
        (lambda rows, y: F.layer_norm(F.linear(rows, y[0, :2, :3].reshape(6, 6)), [6]) + rows, 2),
        (lambda rows, y: F.gelu(rows) * y[0], 1),
        (lambda rows, y: rows.exp() + 1, 4),
    ],
)
def test_rows_that_a_mask_picks_are_changed_and_put_back(change, rank):
    expression = replacing_rows(change, rank)
    expected = expression(**tensors())
    assert 0 < (expected != tensors()["y"]).float().mean() < 1
    np.testing.assert_allclose(on_xla(expression, tensors())[0], expected, 1e-5, 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows, y: rows - rows.mean(0),
        lambda rows, y: rows.cumsum(0),
        lambda rows, y: rows.flip(0) + 1,
        lambda rows, y: rows * rows.shape[0],
        lambda rows, y: y[y[:, :, 0, 0] > 0] * 2,
    ],
)
def test_picked_rows_that_depend_on_each_other_or_move_are_refused(change):
    with pytest.raises(InputError, match=r"aten\.index\.Tensor.*depends on the data"):
        on_xla(replacing_rows(change), tensors())


def test_float64_arithmetic_takes_python_numbers():
    def scaled(x, y, i):
        return (x * 0.1 + 3) ** 2, torch.where(y > 0.5, y, 1e-12)

    inputs = tensors(torch.float64)
    for got, want in zip(on_xla(scaled, inputs), scaled(**inputs), strict=True):
        np.testing.assert_allclose(got, want.numpy(), 1e-14, strict=True)


def test_widened_half_program_keeps_the_digits_of_its_literals():
    def scaled(x, y, i):
        return x * 0.123456 + torch.tensor(7**0.5, dtype=x.dtype) * torch.full_like(y, 1 / 3)

    inputs = tensors(torch.bfloat16)
    expected = scaled(inputs["x"].float(), inputs["y"].float(), None)
    np.testing.assert_allclose(on_xla(scaled, inputs, wide=True)[0], expected, atol=1e-6)


def test_lowest_f16_is_the_lowest_f32_once_widened():
    def masked(x, y, i):
        return x.masked_fill(i >= 0, torch.finfo(x.dtype).min)

    assert (on_xla(masked, tensors(torch.float16))[0] == np.finfo("f2").min).all()
    assert (on_xla(masked, tensors(torch.float16), wide=True)[0] == np.finfo("f4").min).all()


def test_products_keep_their_dimensions_and_never_transpose_a_weight():
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query = torch.nn.Linear(6, 5, device="meta")

        def forward(self, x, y, i):
            return self.query(x) @ y

    with mlir.context():
        text = str(mlir.parse(exported(Attention(), tensors()).module))
    assert "contracting_dims = [3] x [1]" in text
    assert "batching_dims = [0, 1] x [0, 1]" in text
    assert "transpose" not in text


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        (lambda x, y, i: torch.linalg.svdvals(x), r"can't lower aten\.linalg_svdvals"),
        (lambda x, y, i: x.nonzero(), r"can't lower aten\.nonzero"),
        (lambda x, y, i: x + torch.rand_like(x), r"can't lower aten\.rand_like"),
        (lambda x, y, i: x if x.sum() > 0 else y, "can't trace"),
    ],
)
def test_what_cannot_be_lowered_is_named_with_its_module(expression, cause):
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mixer = Expression(expression)

        def forward(self, x, y, i):
            return self.mixer(x, y, i)

    with pytest.raises(InputError, match=rf"{cause}.* mixer \(Expression\)"):
        exported(Outer(), tensors())
