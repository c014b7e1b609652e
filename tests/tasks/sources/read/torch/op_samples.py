"""Calls of each core ATen op, recorded while PyTorch runs the samples that it tests itself with."""

import functools
import itertools
import warnings
from collections import defaultdict
from contextlib import suppress

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_SAMPLES, _LARGEST = 100, 1 << 14
_COMPOSITE = ("avg_pool1d", "interpolate", "var")


def core_ops():
    names = (n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.partition(".") for name in names)
    every = (getattr(getattr(torch.ops.aten, op), kind or "default") for op, _, kind in parts)
    return {op.__name__: op for op in every if torch.Tag.core in op.tags}


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def _is_plain(tensor):
    dense = tensor.layout == torch.strided and not tensor.is_conj()
    return dense and tensor.numel() <= _LARGEST and tensor.dtype != torch.complex32


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.sampled = defaultdict(dict), ""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = (args, kwargs or {})
        if torch.Tag.core not in op.tags or not all(map(_is_plain, _tensors(given))):
            return op(*args, **given[1])
        kept = pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), given)
        made = op(*args, **given[1])
        if not all(map(_is_plain, _tensors(made))):
            return made
        key = repr(pytree.tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), given))
        own = self.sampled.rpartition(".")[2].strip("_") in op.__name__
        self.calls[op.__name__].setdefault((not own, key), kept)
        return made


@functools.cache
def recorded_calls():
    """By op, the arguments of calls that differ in their form. Its own samples come first."""
    with torch.backends.__allow_nonbracketed_mutation():  # The import would forbid it for good.
        from torch.testing._internal.common_methods_invocations import op_db

    recorder = _Recorder()
    for info, dtype in itertools.product(op_db, (torch.float32, torch.int64, torch.bool)):
        if dtype not in info.supported_dtypes("cpu") or "linalg" in info.name:
            continue
        # In inference mode, an op that is made of others is seen whole.
        whole = info.name.endswith(_COMPOSITE)
        learns = dtype.is_floating_point and info.supports_autograd and "nn." in info.name
        learns &= not whole
        recorder.sampled = info.name
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            samples = info.sample_inputs("cpu", dtype, requires_grad=learns)
            for sample in itertools.islice(samples, _SAMPLES if dtype == torch.float32 else 10):
                with (
                    suppress(RuntimeError, TypeError, AssertionError),
                    torch.inference_mode(whole),
                    recorder,
                ):
                    made = _tensors(info(sample.input, *sample.args, **sample.kwargs))[:1]
                    if learns and made and made[0].requires_grad:
                        made[0].backward(torch.rand(made[0].shape))
    found = {
        name: [calls[key] for key in sorted(calls, key=lambda key: key[0])]
        for name, calls in recorder.calls.items()
    }
    return found | dict(_borrowed(found))


def _borrowed(found):
    """Overloads that Python's own calls never reach take the samples of another."""
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "fmod", "gt", "div"):
        ending = "_mode" * (name == "div")
        calls = (call for call in found[f"{name}.Tensor{ending}"] if len(_tensors(call)) == 2)
        own = [((x, y.max().item() or 1), named) for (x, y), named in calls if y.numel()]
        yield f"{name}.Scalar{ending}", own
    floats = [args for args, _ in found["atan2.default"] if args[0].is_floating_point()]
    yield "pow.Scalar", [((1.7, x), {}) for x, _ in floats]
    yield "copy.default", [((x + y, y), {}) for x, y in floats]
    yield "atan2.out", [((x, y), {"out": x + y}) for x, y in floats]
    yield "native_dropout.default", [((x, 0.5, False), {}) for x, _ in floats if x.numel()]
    norms = (args for args, _ in found["_native_batch_norm_legit.default"])
    yield "_native_batch_norm_legit_no_training.default", [(a[:5] + a[6:], {}) for a in norms]
