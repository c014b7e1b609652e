"""Running a saved Core ML program where there is no Core ML.

coremltools computes an op whose inputs are all constants as it builds it, so each op is built
again on its inputs' values. The few that it can't compute are written out here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import ValidationError, first_line
from hloflow.tasks.operations.export.coreml_libraries import Function, ct, load_program, mb

_MOST_TRIPS = 1_000_000
_DATA = ("x", "y", "a", "b", "cond")
_SCATTERS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}


class NoArithmeticError(Exception):
    """Its argument names an op that neither coremltools nor we can compute."""


def read_back(path: str) -> Any:
    """The package's main function."""
    model = ct.models.MLModel(path, skip_model_load=True)
    spec = model.get_spec()
    return load_program(spec, spec.specificationVersion, model.weights_dir or "").functions["main"]


def replay(main: Any, inputs: Mapping[str, Array], overflows: list[str] | None = None) -> Arrays:
    """`overflows` gains a description of each op whose true result doesn't fit in int32."""
    values = {
        var: _typed(inputs[name], var).reshape(var.shape) for name, var in main.inputs.items()
    }
    with np.errstate(all="ignore"):
        results = _run_block(main, values, [] if overflows is None else overflows, release=True)
    return {var.name: array for var, array in zip(main.outputs, results, strict=True)}


def _typed(value: Any, var: Any) -> Array:
    return np.asarray(value).astype(ct.converters.mil.mil.types.nptype_from_builtin(var.dtype))


def _run_block(
    block: Any, values: dict[Any, Any], overflows: list[str], *, release: bool = False
) -> list[Array]:
    def value_of(var: Any) -> Any:
        if isinstance(var, list | tuple):
            return [value_of(each) for each in var]
        return values.get(var, var.val)

    ops = [op for op in block.operations if op.op_type != "const"]
    release = release and not any(op.blocks for op in ops)  # Blocks use values from outside.
    last_use = {var: op for op in ops for var in op.get_flattened_inputs()}
    for op in ops:
        given = {key: value_of(var) for key, var in op.inputs.items() if not key.startswith("_")}
        results = _control_flow(op, given, values, overflows) if op.blocks else _compute(op, given)
        overflows += _overflow(op, given)
        values.update((var, _typed(r, var)) for var, r in zip(op.outputs, results, strict=True))
        for var in op.get_flattened_inputs() if release else ():
            if last_use[var] is op and var not in block.outputs:
                values.pop(var, None)
    return [np.asarray(value_of(var)) for var in block.outputs]


def _control_flow(
    op: Any, given: dict[str, Any], values: dict[Any, Any], overflows: list[str]
) -> Sequence[Array]:
    if op.op_type == "cond":
        return _run_block(op.blocks[0 if np.all(given["pred"]) else 1], values, overflows)
    carried, (condition, body) = given["loop_vars"], op.blocks
    for _ in range(_MOST_TRIPS):
        for block in (condition, body):
            values.update(zip(block.inputs, carried, strict=True))
        if not _run_block(condition, values, overflows)[0].all():
            return list(carried)
        carried = _run_block(body, values, overflows)
    raise ValidationError(f"a loop of the Core ML program didn't end in {_MOST_TRIPS} trips")


def _compute(op: Any, given: dict[str, Any]) -> Sequence[Any]:
    if op.op_type in _OURS:
        return [_OURS[op.op_type](**given)]
    plain = {key: _plain(value, is_data=key in _DATA) for key, value in given.items()}
    try:
        with Function({}, opset_version=ct.target.iOS18):
            made = getattr(mb, op.op_type)(**plain)
    except (ValueError, TypeError, AttributeError, IndexError, NotImplementedError) as error:
        raise NoArithmeticError(f"{op.op_type} ({first_line(error):.100})") from None
    results = [var.val for var in (made if isinstance(made, list | tuple) else [made])]
    if any(result is None for result in results):
        raise NoArithmeticError(op.op_type)
    return results


def _overflow(op: Any, given: dict[str, Any]) -> list[str]:
    if op.op_type not in _GROWING or _typed(0, op.outputs[0]).dtype != np.int32:
        return []
    wide = {k: np.asarray(v, np.float64) if k in ("x", "y") else v for k, v in given.items()}
    true = np.asarray(_GROWING[op.op_type](**wide))
    beyond = true[(true >= 2**31) | (true < -(2**31))]
    return [f"its op {op.op_type} gives {beyond[0]:.0f}"] if beyond.size else []


def _matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    return np.asarray((x.mT if transpose_x else x) @ (y.mT if transpose_y else y))


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(axes))


_GROWING: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "pow": lambda x, y: x**y,
    "square": lambda x: x * x,
    "cast": lambda x, **_: x,
    "matmul": _matmul,
    "reduce_sum": lambda x, axes=None, **_: x.sum(_axes(axes)),
    "reduce_prod": lambda x, axes=None, **_: x.prod(_axes(axes)),
}
"""The ops whose result may be larger than their operands, computed in float64."""


def _plain(value: Any, *, is_data: bool) -> Any:
    """coremltools wants scalars as scalars, and hands its flags on to NumPy, which wants bools."""
    value = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
    return bool(value) if isinstance(value, np.bool_) and not is_data else value


def _windows(x: Array, sizes: Sequence[int], strides: Any, dilations: Any) -> Array:
    """`[batch, channel, *places, *window]`."""
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=True)]
    view: Array = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    return view[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]


def _padded(x: Array, pad_type: str, pad: Any, fill: float) -> Array:
    if pad_type not in ("valid", "custom"):
        raise NoArithmeticError(f"with {pad_type} padding")
    edges = np.reshape(pad, (-1, 2)).tolist() if pad_type == "custom" else [(0, 0)] * (x.ndim - 2)
    return np.pad(x, [(0, 0), (0, 0), *edges], constant_values=fill)


def _conv(
    x: Array, weight: Array, strides: Any, pad_type: str, dilations: Any, groups: int, **more: Any
) -> Array:
    rank = x.ndim - 2
    windows = _windows(
        _padded(x, pad_type, more.get("pad"), 0), weight.shape[2:], strides, dilations
    )
    axes = [1, *range(2 + rank, 2 + 2 * rank)], list(range(1, 2 + rank))
    parts = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    made = np.concatenate([np.tensordot(part, kernel, axes) for part, kernel in parts], -1)
    return np.asarray(np.moveaxis(made + more.get("bias", 0), -1, 1))


def _conv_transpose(
    x: Array, weight: Array, strides: Any, pad_type: str, dilations: Any, groups: int, **more: Any
) -> Array:
    """Each place of the kernel adds its product with the input to a strided part of the result."""
    if pad_type not in ("valid", "custom"):
        raise NoArithmeticError(f"conv_transpose with {pad_type} padding")
    rank, kernel = x.ndim - 2, weight.shape[2:]
    spans = (np.array(x.shape[2:]) - 1) * strides + 1
    sizes = spans + (np.array(kernel) - 1) * dilations
    cut = np.reshape(more["pad"], (-1, 2)) if pad_type == "custom" else np.zeros((rank, 2), int)
    wanted = more["output_shape"][2:] if "output_shape" in more else sizes - cut.sum(1)
    made = np.zeros((len(x), *np.maximum(sizes, cut[:, 0] + wanted), weight.shape[1] * groups))
    parts = list(zip(np.split(x, groups, 1), np.split(weight, groups), strict=True))
    for place in np.ndindex(*kernel):
        starts = np.array(place) * dilations
        products = [np.tensordot(part, own[:, :, *place], ([1], [0])) for part, own in parts]
        made[:, *map(slice, starts, starts + spans, strides)] += np.concatenate(products, -1)
    kept = made[:, *map(slice, cut[:, 0], cut[:, 0] + wanted)]
    return np.asarray(np.moveaxis(kept + more.get("bias", 0), -1, 1))


def _max_pool(x: Array, kernel_sizes: Any, strides: Any, pad_type: str, **more: Any) -> Array:
    if more.get("ceil_mode"):
        raise NoArithmeticError("max_pool with ceil_mode")
    padded = _padded(x, pad_type, more.get("pad"), -np.inf)
    windows = _windows(padded, kernel_sizes, strides, [1] * len(strides))
    pooled: Array = windows.max(tuple(range(x.ndim, windows.ndim)))
    return pooled


def _batch_norm(
    x: Array, mean: Array, variance: Array, epsilon: float = 1e-5, **more: Any
) -> Array:
    """coremltools' passes make this of a product and a sum for each channel."""
    last = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + epsilon)
    return np.asarray(np.moveaxis(last * more.get("gamma", 1) + more.get("beta", 0), -1, 1))


def _sliding_windows(x: Array, axis: int, size: int, stride: int) -> Array:
    axis %= x.ndim
    view = np.moveaxis(sliding_window_view(x, int(size), axis), -1, axis + 1)
    return view[(*[slice(None)] * axis, slice(None, None, stride))]


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0, **_: Any) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    gathered: Array = x[(*batches, *np.moveaxis(indices, -1, 0))]
    return gathered


def _scatter_nd(data: Array, indices: Array, updates: Array, mode: str, **_: Any) -> Array:
    made, where = np.array(data), tuple(np.moveaxis(indices, -1, 0))
    if mode == "update":
        made[where] = updates
    else:
        _SCATTERS[mode].at(made, where, updates)
    return made


_OURS: dict[str, Callable[..., Array]] = {
    "batch_norm": _batch_norm,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "gather_nd": _gather_nd,
    "max_pool": _max_pool,
    "scatter_nd": _scatter_nd,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sliding_windows": _sliding_windows,
}
