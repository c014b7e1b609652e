"""Another Hugging Face checkpoint, read for programs that a bundle already has."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hloflow.spec.errors import InputError, some
from hloflow.spec.generation import FORWARD, IDS, SOURCE_FILES, TOKENS, generates
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import cast
from hloflow.tasks.locate.model_folder import CONFIG, locate
from hloflow.tasks.model import Model, Request
from hloflow.tasks.read.huggingface import reader
from hloflow.tasks.read.huggingface.checkpoint import (
    read_config,
    read_weights,
    refuse_loose_weights,
)
from hloflow.tasks.read.huggingface.exported import library_versions
from hloflow.tasks.read.huggingface.tokenizer_files import text_assets
from hloflow.tasks.reference.huggingface.reference import BLOCK_ELEMENTS, TransformersReference
from hloflow.tasks.transform.screen import screened

_NOT_COMPUTED_WITH = {
    *("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "id2label", "label2id"),
}


def read_swapped(bundle: Bundle, request: Request) -> Model:
    """Its weights, reference and assets. The bundle's `assets/` stand in for what it lacks."""
    manifest, options = bundle.manifest, request.options
    assets = files.join(bundle.root, "assets")
    source = locate(assets, options)
    text, config = read_config(source.folder)
    if options.no_validate:
        _require_same_config(config, json.loads(bundle.read(f"assets/{CONFIG}")), source.folder)
    stored = {name for name, weight in manifest.weights.items() if not weight.buffer}
    plain = not (source.adapter or source.modules)
    found = read_weights(source.weights, optional=False) or {} if plain else {}
    if not found or not found.keys() <= stored:
        # Only the model itself can say what other tensors are for.
        return _same_outputs(reader.read(replace(request, source=assets)), bundle, source.folder)

    refuse_loose_weights(source, options.leave_out)
    main = manifest.functions[FORWARD]
    kept = {
        name: bundle.read(path)
        for path in manifest.files
        if (name := path.removeprefix("assets/")) not in (path, TOKENS, *SOURCE_FILES)
    }
    carried, notes = dict[str, bytes](), list[str]()
    if any(spec.name.endswith(IDS) for spec in main.inputs):
        carried, notes = text_assets(source, config, request, needed=generates(manifest.functions))
    stages = (stage for function in manifest.functions.values() for stage in function.stages)
    probes = (spec.name for stage in stages for spec in stage.outputs if ":" in spec.name)
    largest = max(math.prod(tensor.shape) for tensor in found.values())
    reference = TransformersReference(
        source=source,
        config=config,
        dtype=manifest.validation.precision or "float32",
        cast_to=options.weight_dtype,
        layers=tuple(dict.fromkeys(probe.rpartition(":")[0] for probe in probes)),
        weights=tuple(found),
        buffers=tuple(manifest.weights.keys() - stored),
        versions=library_versions(),
        memory=8 * largest + 24 * min(largest, BLOCK_ELEMENTS),
    )
    return Model(
        kind=manifest.job.source_kind,
        functions={},
        weights={n: screened(cast(t, options.weight_dtype, n), n) for n, t in found.items()},
        reference=reference,
        assets={**kept, CONFIG: text, **carried},
        notes=tuple(notes),
    )


def _require_same_config(new: Mapping[str, Any], old: Mapping[str, Any], folder: str) -> None:
    names = sorted({*new, *old} - _NOT_COMPUTED_WITH)
    if differing := [name for name in names if new.get(name) != old.get(name)]:
        raise InputError(
            f"the {CONFIG} in {folder} differs from the bundle's in {some(differing)}",
            "Leave --no-validate out to see if that matters, or convert the checkpoint itself.",
        )


def _same_outputs(model: Model, bundle: Bundle, folder: str) -> Model:
    ours = [spec.name for spec in bundle.manifest.functions[FORWARD].outputs]
    theirs = [spec.name for spec in model.functions[FORWARD].outputs]
    if ours != theirs:
        raise InputError(
            f"the model in {folder} gives {some(theirs)}, and the bundle {some(ours)}",
            "Convert the checkpoint itself.",
        )
    return model
