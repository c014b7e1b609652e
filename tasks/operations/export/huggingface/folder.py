"""The files of the export, as data: its shards of lazy tensors, and its small files."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hloflow.spec import digests
from hloflow.spec.errors import InputError, some
from hloflow.spec.export import ExportOptions
from hloflow.spec.generation import (
    AS_SAVED,
    GENERATION_CONFIG,
    SOURCE_FILES,
    SOURCE_TOOL_TEMPLATE,
    TOKENIZER,
    TOKENS,
    TOOL_TEMPLATE,
    json_asset,
)
from hloflow.spec.manifest import FileRecord
from hloflow.spec.sizes import GIB
from hloflow.storage.bundle import shards
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import TensorStream, create_hashed
from hloflow.storage.bundle.weights import ModelWeights
from hloflow.storage.cache import Cache, default_root
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import PackedTensor, packed_among
from hloflow.tasks.base.locate.model_folder import CONFIG, MODULES, ModelFolders
from hloflow.tasks.base.origin import EMBEDDING
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations.export.huggingface import compressed, schemes
from hloflow.tasks.operations.export.huggingface.left_out import left_out_tensors
from hloflow.tasks.operations.export.huggingface.outline import Outline, outline_of
from hloflow.tasks.operations.export.huggingface.schemes import Plain, Scheme

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_SHARD_BYTES = 2 * GIB
_CURED_BY_CONVERTING = (Plain.GROUPS, Plain.SCALES)


@dataclass(frozen=True)
class Shard:
    path: str
    tensors: Mapping[str, LazyTensor] = field(repr=False)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True)
class Folder:
    shards: tuple[Shard, ...]
    small: Mapping[str, bytes] = field(repr=False)
    values: Mapping[str, LazyTensor] = field(repr=False)
    """By key, what each weight must read back as."""
    left_out: frozenset[str]
    """The keys that the bundle doesn't hold, whether or not they were copied."""
    notes: tuple[str, ...]


def require_transformers_model(bundle: Bundle) -> None:
    if f"assets/{CONFIG}" not in bundle.manifest.files:
        raise InputError(
            f"{bundle.root} has no transformers config: it was made from "
            f"{bundle.manifest.job.source_kind}, and a Hugging Face folder needs one",
            "Export it --to stablehlo, or convert a checkpoint that save_pretrained wrote.",
        )


def assets_digest(bundle: Bundle) -> str:
    """Of what the folder is made from, beside the bundle's weights."""
    listed = bundle.manifest.files.items()
    assets = {path: record.digest for path, record in listed if path.startswith("assets/")}
    return digests.digest_of(assets, bundle.manifest.left_out)


def lay_out(bundle: Bundle, options: ExportOptions) -> Folder:
    manifest, small = bundle.manifest, _small_files(bundle, options)
    buffers = {name for name, weight in manifest.weights.items() if weight.buffer}
    own: dict[str, LazyTensor] = {n: t for n, t in ModelWeights(bundle).items() if n not in buffers}
    steps = [entry["path"] for entry in json.loads(small.get(MODULES, "[]"))[1:]]
    of_steps = {step: _take(own, f"{step}.") for step in steps}
    copied, config = left_out_tensors(bundle, options), json_asset(bundle, CONFIG)
    code = files.join(bundle.root, "assets", AS_SAVED)
    folders = ModelFolders((code,), code, code, None, None, options.trust_remote_code)
    outline = outline_of(folders, config, [*own, *copied], Cache(default_root()))

    chosen = (
        {} if options.dequantize else schemes.choose(own, outline, ours=bool(manifest.quantised))
    )
    if manifest.quantised and chosen:
        _require_mostly_packed(bundle, own, chosen)
    packed = {name: scheme for name, scheme in chosen.items() if isinstance(scheme, Scheme)}
    values = {outline.owners.get(name, name): tensor for name, tensor in (own | copied).items()}
    stored: dict[str, LazyTensor] = {}
    for name, tensor in values.items():
        if name in packed and isinstance(tensor, PackedTensor):
            stored |= compressed.parts_of(name, tensor, packed[name])
        else:
            stored[name] = tensor
    config = _described(config, outline, manifest.validation.precision or "float32")
    if packed:
        matrices = (n for n, t in values.items() if len(t.shape) == 2 and n.endswith(".weight"))
        plain = [name for name in matrices if name not in packed]
        config["quantization_config"] = schemes.quantization_config(packed, plain, outline)

    groups = shards.pack(stored, _SHARD_BYTES)
    made = [
        Shard(f"model-{number:05}-of-{len(groups):05}.safetensors", _aligned(group))
        for number, group in enumerate(groups, 1)
    ]
    index = {
        "metadata": {"total_size": sum(shard.nbytes for shard in made)},
        "weight_map": dict(sorted((key, shard.path) for shard in made for key in shard.tensors)),
    }
    small |= {name: _json(fields) for name, fields in ((CONFIG, config), (INDEX, index))}
    made += [Shard(f"{step}/{WEIGHTS}", held) for step, held in of_steps.items() if held]
    left_out = frozenset(manifest.left_out or ())
    notes = _notes(own, chosen, copied, left_out)
    return Folder(tuple(made), small, values, left_out, tuple(notes))


def write_shard(root: str, shard: Shard) -> FileRecord:
    """Stream one file of the export."""
    with (
        progress.advancing("export") as advance,
        create_hashed(files.join(root, shard.path)) as writer,
    ):
        writer.write(encode_header(shard.tensors))
        for tensor in shard.tensors.values():
            for chunk in TensorStream(tensor, advance):
                writer.write(chunk)
    return writer.record


def _json(fields: Mapping[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


def _take(weights: dict[str, LazyTensor], prefix: str) -> dict[str, LazyTensor]:
    names = [name for name in weights if name.startswith(prefix)]
    return {name.removeprefix(prefix): weights.pop(name) for name in names}


def _aligned(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The format allows no padding, so those whose sizes keep the next one aligned come first."""
    return dict(sorted(tensors.items(), key=lambda item: -math.gcd(item[1].nbytes, 64)))


def _small_files(bundle: Bundle, options: ExportOptions) -> dict[str, bytes]:
    """The source's own. A bundle of an earlier release has only those that it generates with."""
    if bundle.manifest.job.options.get("trust_remote_code") and not options.trust_remote_code:
        raise InputError(
            "the bundle was made by running code that came with its checkpoint",
            "Pass --trust-remote-code to run that code again.",
        )
    paths = (path for path in bundle.manifest.files if path.startswith("assets/"))
    own = {path.removeprefix("assets/"): bundle.read(path) for path in paths}
    saved = {n.partition("/")[2]: own.pop(n) for n in list(own) if n.startswith(f"{AS_SAVED}/")}
    special, tools = json.loads(own.pop(TOKENS, b"{}")).get("special"), own.pop(TOOL_TEMPLATE, None)
    if saved.keys() & SOURCE_FILES:
        own = {
            n: data for n, data in own.items() if n == GENERATION_CONFIG or n not in SOURCE_FILES
        }
    elif TOKENIZER in own:
        own |= {"special_tokens_map.json": _json(special)} if special else {}
        own |= {SOURCE_TOOL_TEMPLATE: tools} if tools else {}
    if (
        any(spec.name == EMBEDDING for spec in bundle.manifest.main.outputs)
        and MODULES not in saved
    ):
        raise InputError(
            f"{bundle.root} doesn't keep the settings of its sentence-transformers modules",
            "Convert its source to a new DEST, and export that.",
        )
    return own | saved


def _described(config: Mapping[str, Any], outline: Outline, dtype: str) -> dict[str, Any]:
    """With the class, the type and the ties that the bundle has, which engines take from here."""

    def corrected(fields: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: dtype for name in ("dtype", "torch_dtype") if name in fields}
        return {**fields, **own, **({"tie_word_embeddings": False} if outline.untied else {})}

    made: dict[str, Any] = corrected(config) | {"architectures": [outline.architecture]}
    if isinstance(made.get("text_config"), dict):
        made["text_config"] = corrected(made["text_config"])
    made.pop("transformers_weights", None)
    return made if "torch_dtype" in made else made | {"dtype": dtype}


def _require_mostly_packed(
    bundle: Bundle, weights: Mapping[str, LazyTensor], chosen: Mapping[str, Scheme | Plain]
) -> None:
    """Whoever asked for `--quantize` wants a small model, and may be able to get one."""
    layers = {name: how for name, how in chosen.items() if how is not Plain.TABLE}
    curable = [name for name, how in layers.items() if how in _CURED_BY_CONVERTING]
    size, whole = (sum(weights[name].nbytes for name in names) for names in (curable, layers))
    if 2 * size <= whole and any(isinstance(how, Scheme) for how in layers.values()):
        return
    names = curable or [name for name in layers if layers[name] is not Plain.FUSED] or [*chosen]
    asked, why = bundle.manifest.job.options.get("quantize", "int8"), chosen[names[0]]
    assert isinstance(why, Plain)
    groups = "no --group-size"
    if asked != "fp8":
        groups = (
            "a --group-size of 32, 64 or 128 that divides every row, or as large as the longest"
        )
    raise InputError(
        f"{some(names, 2)} can't be written as compressed-tensors: {why.value}",
        f"Convert the source to a new DEST with --quantize {asked} and {groups}." * bool(curable),
        "To export this bundle's values as plain weights, pass --dequantize.",
    )


def _notes(
    weights: Mapping[str, LazyTensor],
    chosen: Mapping[str, Scheme | Plain],
    copied: Mapping[str, LazyTensor],
    left_out: frozenset[str],
) -> list[str]:
    said: dict[str, list[str]] = defaultdict(list)
    for name, tensor in packed_among(weights).items():
        if isinstance(how := chosen.get(name), Plain):
            said[f"Written plain, with the same values, as {how.value}"].append(name)
        elif how and how.code == "int8" and tensor.packing.code == "uint4":
            said["Widened to 8 bits, with the same values, so that engines load them"].append(name)
    said["Copied from the source"] += copied
    said["Left out, as asked"] += sorted(left_out - copied.keys())
    return [f"{what}: {some(names, 3)}." for what, names in said.items() if names]
