"""Callers' arrays, checked against a signature."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.signature import TOKEN, TensorSpec, path_of


def _listing(specs: Sequence[TensorSpec]) -> str:
    shown = (f"{s.name} {dtypes.describe(s.dtype, s.shape)}" for s in specs if s.dtype != TOKEN)
    return ", ".join(shown) or "none"


def by_name(
    given: Mapping[str, Any],
    specs: Sequence[TensorSpec],
    role: str,
    ignored: Sequence[Sequence[int | None]] = (),
) -> dict[str, Any]:
    """Values under the names that the signature has, less one for each shape that is `ignored`.

    A name may be spelt as any path, and may lack its first part: the output `cache.k0` goes back
    in as `state['cache']['k0']`.
    """
    known = [spec.name for spec in specs]
    if set(given) <= set(known):
        return dict(given)
    found, spare = dict[str, Any](), list(ignored)
    paths = [(name, path_of(name)) for name in known]
    for name, value in given.items():
        path = path_of(name)
        own = [name] if name in known else [n for n, whole in paths if whole == path]
        own = own or [n for n, whole in paths if whole[1:] == path and n not in given]
        if len(own) == 1 and own[0] in found:
            raise InputError(f"the {role} {own[0]} is given twice, once as {name}", "Keep one.")
        if len(own) == 1:
            found[own[0]] = value
        elif not own and (fits := [shape for shape in spare if _has_shape(value, shape)]):
            spare.remove(fits[0])
        else:
            raise InputError(
                f"there is no {role} {name}",
                f"{did_you_mean(name, known)} The {role}s are: {_listing(specs)}.".strip(),
            )
    return found


def _has_shape(value: Any, shape: Sequence[int | None]) -> bool:
    own = value.shape if hasattr(value, "shape") else as_array("an input", value).shape
    sizes = zip(own, shape, strict=False)
    return len(own) == len(shape) and all(size in (None, actual) for actual, size in sizes)


def bind(specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> Arrays:
    """An array of just the right type for every input."""
    given, bound = by_name(given, specs, "input"), {}
    for spec in specs:
        if spec.dtype == TOKEN:
            bound[spec.name] = np.zeros(0, bool)
        elif spec.name in given:
            bound[spec.name] = conformed(spec, given[spec.name])
        elif spec.fill is not None and spec.static_shape is not None:
            bound[spec.name] = np.full(spec.static_shape, spec.fill, dtypes.named(spec.dtype).numpy)
        else:
            raise InputError(
                f"the input {spec.name} is missing", f"The inputs are: {_listing(specs)}."
            )
    return bound


def as_array(name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} isn't an array: {error}") from None


def shaped(spec: TensorSpec, value: Any) -> Array:
    """`value` as a numeric array of the spec's shape, in whatever type it has."""
    array = as_array(spec.name, value)
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and spec.dtype == "bfloat16":
        array = array.view(dtypes.named("bfloat16").numpy)  # As `np.savez` leaves it.
    if spec.dtype == "complex128" and array.dtype == np.float64 and array.shape == (*spec.shape, 2):
        array = np.ascontiguousarray(array).view(np.complex128)[..., 0]  # As safetensors holds it.
    wanted = dtypes.describe(spec.dtype, spec.shape)
    if array.shape != spec.shape or array.dtype.name not in dtypes.BY_NAME:
        given = dtypes.describe(array.dtype.name, array.shape)
        raise InputError(
            f"{spec.name} must be {wanted}, and is {given}",
            "A bundle's shapes are fixed when it is made (--batch, --seq-len, --input-shape).",
        )
    return array


def conformed(spec: TensorSpec, value: Any) -> Array:
    array = shaped(spec, value)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        narrowed = array.astype(dtypes.named(spec.dtype).numpy, copy=False)
        if narrowed is not array:
            back = narrowed.astype(array.dtype)
            same = (back == array) | ((back != back) & (array != array))
            if not same.all() or ((narrowed.real < 0) != (array.real < 0)).any():
                raise InputError(
                    f"{spec.name} must be {spec.dtype}, and its {array.dtype.name} values "
                    "would change on the way",
                    f"Round them to {spec.dtype} yourself first.",
                )
    if spec.strict and spec.limit is not None:
        outside = narrowed[(narrowed < 0) | (narrowed >= spec.limit)]
        if outside.size:
            raise InputError(
                f"{spec.name} holds {outside[0]}, and must lie between 0 and {spec.limit - 1}",
                "It indexes a table of that size. For text, use the model's own tokenizer.",
            )
    return narrowed


def require_static(specs: Sequence[TensorSpec]) -> None:
    """XLA compiles only for fixed shapes."""
    if dynamic := [spec for spec in specs if spec.static_shape is None]:
        sizes = "x".join(str(size or 2) for size in dynamic[0].shape)
        raise InputError(
            f"compiling needs fixed shapes, and these are dynamic: {_listing(dynamic)}",
            "Convert the source with --size NAME=1,8 for each symbolic dimension,",
            f"or with --input-shape {dynamic[0].name}={sizes} for each such input, or",
            "keep them dynamic in the portable program with --target none --no-validate.",
        )
