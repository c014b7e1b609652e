"""The formats of quantised checkpoints, and a checkpoint's tensors gathered into its weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hloflow.spec.errors import InputError, some
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.read.huggingface.quantised.awq import Awq
from hloflow.tasks.read.huggingface.quantised.bitsandbytes import BitsAndBytes
from hloflow.tasks.read.huggingface.quantised.compressed_tensors import CompressedTensors
from hloflow.tasks.read.huggingface.quantised.format import Format, Parts
from hloflow.tasks.read.huggingface.quantised.fp8 import Fp8
from hloflow.tasks.read.huggingface.quantised.gptq import Gptq
from hloflow.tasks.read.huggingface.quantised.mxfp4 import Mxfp4

FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
"""By `quant_method`."""

_SETTINGS = ("quantization_config", "compression_config")
_AT_RUN_TIME = {
    "activations": re.compile(r"[._]((input|output)_(scale(_ub)?|zero_point)|activation_scale)$"),
    "the KV cache": re.compile(r"\.(q|k|v|kv)_(scale|zero_point)$"),
}
_SIGNS = (".qweight", ".weight_packed", ".weight_scale_inv", ".weight.absmax")
_READS_AT_ONCE = 8


def split_config(config: Mapping[str, Any], url: str) -> tuple[dict[str, Any], Format | None]:
    """The config of the model as if it had plain weights, and the format that they are in."""
    plain, found = dict(config), list[Any]()
    inner = {name: dict(part) for name, part in config.items() if isinstance(part, dict)}
    for part in (plain, *(part for name, part in inner.items() if name not in _SETTINGS)):
        found += (part.pop(name) for name in _SETTINGS if part.get(name))
    if not found:
        return plain, None
    settings = found[0] if isinstance(found[0], dict) else {}
    older = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & settings.keys() else None
    method = str(settings.get("quant_method") or older or "a method that it doesn't name").lower()
    if method not in FORMATS:
        raise InputError(
            f"{url} is quantised with {method[:100]}, which isn't read",
            f"These are: {', '.join(FORMATS)}. Convert another release of the model.",
        )
    try:
        scheme = FORMATS[method]({**settings, "quant_method": method}, url)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"the quantization_config in {url} isn't as {method} writes one: "
            f"{type(error).__name__}: {error}",
            "Download or save it again.",
        ) from None
    return {name: inner.get(name, value) for name, value in plain.items()}, scheme


def find_parts(scheme: Format, types: Mapping[str, str]) -> dict[str, tuple[str, list[str]]]:
    """For each packed weight, the stem of its keys and the endings that the checkpoint has."""
    stems = filter(None, (scheme.claims(key, dtype) for key, dtype in types.items()))
    return {s + scheme.WEIGHT: (s, [e for e in scheme.ENDINGS if s + e in types]) for s in stems}


def gathered(
    scheme: Format | None, tensors: Mapping[str, LazyTensor], url: str
) -> dict[str, LazyTensor]:
    """The checkpoint with each packed weight as one tensor, and no scales for activations."""
    if scheme is None:
        if signs := [key for key in tensors if key.endswith(_SIGNS)]:
            raise InputError(
                f"{url} is quantised, and its config doesn't say how: it has {some(signs, 2)}",
                "Put the settings of the tool that wrote it in config.json, as its "
                "quantization_config.",
            )
        return dict(tensors)
    found = find_parts(scheme, {key: tensor.dtype for key, tensor in tensors.items()})
    parts = [
        Parts(name, stem, {ending: tensors[stem + ending] for ending in endings}, url)
        for name, (stem, endings) in found.items()
    ]
    taken = {each.stem + ending for each in parts for ending in each.tensors}
    if twice := found.keys() & tensors.keys() - taken:
        raise InputError(
            f"{url} holds {min(twice)} both packed and plain", "Save it again with only one."
        )
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:  # Some formats keep a shape in a tensor.
        packed = dict(zip(found, pool.map(scheme.packed, parts), strict=True))
    plain = (key for key in sorted(tensors.keys() - taken) if not _scaled_at_run_time([key]))
    return {**{key: tensors[key] for key in plain}, **packed}


def _scaled_at_run_time(keys: Iterable[str]) -> list[str]:
    return [what for key in keys for what, form in _AT_RUN_TIME.items() if form.search(key)]


def scheme_notes(scheme: Format, keys: Iterable[str], dtype: str) -> list[str]:
    also = dict.fromkeys((*scheme.also, *_scaled_at_run_time(keys)))
    return [
        f"The checkpoint's {scheme.settings['quant_method']} scheme also quantises "
        f"{' and '.join(also)}. The bundle and its reference don't: they keep that in {dtype}."
    ] * bool(also)
