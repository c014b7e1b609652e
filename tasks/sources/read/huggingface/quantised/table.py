"""The formats of quantised checkpoints, and a checkpoint's tensors gathered into its weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hloflow.spec.errors import InputError, some
from hloflow.spec.options import is_named
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import packed_among
from hloflow.tasks.sources.read.huggingface.quantised import settings as rule
from hloflow.tasks.sources.read.huggingface.quantised.awq import Awq
from hloflow.tasks.sources.read.huggingface.quantised.bitsandbytes import BitsAndBytes
from hloflow.tasks.sources.read.huggingface.quantised.compressed_tensors import CompressedTensors
from hloflow.tasks.sources.read.huggingface.quantised.format import Format, Parts
from hloflow.tasks.sources.read.huggingface.quantised.fp8 import Fp8
from hloflow.tasks.sources.read.huggingface.quantised.gptq import Gptq
from hloflow.tasks.sources.read.huggingface.quantised.modelopt import ModelOpt
from hloflow.tasks.sources.read.huggingface.quantised.mxfp4 import Mxfp4

FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
"""By `quant_method`."""

_SETTINGS = ("quantization_config", "compression_config")
_AT_RUN_TIME = {
    "activations": re.compile(
        r"[._]((input|output)_((global_)?scale(_ub)?|zero_point)|activation_scale)$"
    ),
    "the KV cache": re.compile(r"\.(q|k|v|kv)_(scale|zero_point)$"),
}
_SIGNS = (".qweight", ".weight_packed", ".weight_scale_inv", ".weight.absmax", ".weight_scale_2")
_READS_AT_ONCE = 8


def split_config(
    config: Mapping[str, Any], url: str, leave_out: Sequence[str]
) -> tuple[dict[str, Any], Format | None]:
    """The config of the model as if it had plain weights, and the format that they are in."""
    plain, found = dict(config), list[Any]()
    inner = {name: dict(part) for name, part in config.items() if isinstance(part, dict)}
    for part in (plain, *(part for name, part in inner.items() if name not in _SETTINGS)):
        found += (part.pop(name) for name in _SETTINGS if part.get(name))
    if not found:
        return plain, None
    scheme = format_of(found[0] if isinstance(found[0], dict) else {}, url, leave_out)
    return {name: inner.get(name, value) for name, value in plain.items()}, scheme


def format_of(settings: Mapping[str, Any], url: str, leave_out: Sequence[str]) -> Format:
    if isinstance(inner := settings.get("quantization"), dict):  # As Model Optimizer's own file.
        settings = {**{k: v for k, v in settings.items() if k != "quantization"}, **inner}
    older = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & settings.keys() else None
    older = "modelopt" if "quant_algo" in settings else older
    method = str(settings.get("quant_method") or older or "a method that it doesn't name").lower()
    if method not in FORMATS:
        raise InputError(
            f"{url} is quantised with {method[:100]}, which isn't read",
            f"These are: {', '.join(FORMATS)}. Convert another release of the model.",
        )
    try:
        scheme = FORMATS[method]({**settings, "quant_method": method}, url)
        unknown = dict.fromkeys(scheme.unknown_settings())
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"the quantization_config in {url} isn't as {method} writes one: "
            f"{type(error).__name__}: {error}",
            "Download or save it again.",
        ) from None
    forms = {name: (name, f"{_SETTINGS[0]}.{name}") for name in unknown}
    if left := [n for n in unknown if not any(is_named(form, leave_out) for form in forms[n])]:
        raise rule.refusal(left, method, url)
    return scheme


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


def explain_spare(
    spare: Iterable[str], tensors: Mapping[str, LazyTensor], leave_out: Sequence[str], url: str
) -> dict[str, str]:
    """What the unused tensors inside packed layers are. Only a bias of zeros is harmless."""
    layers = {name.removesuffix(".weight") for name in packed_among(tensors)}
    own = [name for name in spare if name.rpartition(".")[0] in layers]
    # A layer that the model lacks altogether is accounted for as any other is.
    unused = {name.removesuffix(".weight") for name in own}
    own = [name for name in own if name.rpartition(".")[0] not in unused]
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        empty = pool.map(lambda n: n.endswith(".bias") and not tensors[n].read().any(), own)
        zeros = {name for name, is_empty in zip(own, empty, strict=True) if is_empty}
    if unread := [name for name in own if name not in zeros and not is_named(name, leave_out)]:
        raise InputError(
            f"the quantised layers in {url} hold tensors that aren't read, and that change what "
            f"they compute: {some(unread)}",
            "Convert another release of the model, or have its maker's tools dequantise it.",
            unused=unread,
        )
    return dict.fromkeys(zeros, "biases of zeros, which the quantiser added")


def _scaled_at_run_time(keys: Iterable[str]) -> list[str]:
    return [what for key in keys for what, form in _AT_RUN_TIME.items() if form.search(key)]


def scheme_notes(scheme: Format, keys: Iterable[str], dtype: str) -> list[str]:
    also = dict.fromkeys((*scheme.also, *_scaled_at_run_time(keys)))
    return [
        f"The checkpoint's {scheme.settings['quant_method']} scheme also quantises "
        f"{' and '.join(also)}. The bundle and its reference don't: they keep that in {dtype}."
    ] * bool(also)
