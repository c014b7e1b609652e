"""The folder as transformers and compressed-tensors read it, a layer at a time.

Nothing here goes by what we meant to write: the config on disk says which scheme each module has,
and that library unpacks it. This runs in a child process.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers

from hloflow.runtime.check.chain import measure_end_to_end, stored_cases
from hloflow.runtime.check.tolerance import bundle_rule
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import HloflowError, ValidationError, first_line, some
from hloflow.spec.export import ExportOptions
from hloflow.spec.generation import IDS, LOGITS, MASK, SHORT_CASE
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes
from hloflow.tasks.base.locate.model_folder import CONFIG, ModelFolders, locate, read_json
from hloflow.tasks.base.model import Query
from hloflow.tasks.base.origin import CheckpointOrigin, ModelProfile
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations.export import check
from hloflow.tasks.operations.export.function import ExportedFunction
from hloflow.tasks.operations.export.huggingface.folder import INDEX, Folder
from hloflow.tasks.operations.export.huggingface.outline import EXPERT
from hloflow.tasks.operations.export.replay import failure, share
from hloflow.tasks.sources.calling.arrays import Tensor
from hloflow.tasks.sources.read.huggingface.architecture import load_architecture
from hloflow.tasks.sources.read.huggingface.parameters import destinations
from hloflow.tasks.sources.read.huggingface.sentence_modules import read_pipeline
from hloflow.tasks.sources.reference.huggingface import deferred
from hloflow.tasks.sources.reference.huggingface.oracle import TransformersOracle
from hloflow.tasks.sources.reference.huggingface.stock_files import open_file

_ROWS = 128
"""Zero points and scales are shared by at most so many rows."""
_BAND_ELEMENTS = 1 << 19


def check_folder(
    bundle: Bundle, root: str, folder: Folder, options: ExportOptions
) -> tuple[str, float]:
    """What was checked, and the largest error as a share of its bound."""
    folders = locate(root, Options(trust_remote_code=options.trust_remote_code))
    fields = read_json(root, CONFIG)
    settings = fields.pop("quantization_config", None)
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch, torch.no_grad():
        try:
            tensors: dict[str, Tensor] = {}
            for path in set(read_json(root, INDEX)["weight_map"].values()):
                tensors |= open_file(files.join(root, path), Path(scratch, path))
            unpacked = _unpacked(folders, fields, settings, tensors) if settings else {}
            tensors |= {key: each.deferred() for key, each in unpacked.items()}
            _require_every_key(folders, fields, tensors, folder)
            _require_same_values(tensors, folder.values)
            worst, origin = _run(
                ExportedFunction(bundle, _main(bundle), options), folders, fields, unpacked
            )
        except HloflowError:
            raise
        except Exception as error:  # These libraries refuse a folder with errors of every kind.
            raise ValidationError(
                f"transformers can't load the export: {type(error).__name__}: {first_line(error)}",
                "Nothing was published. If its weights are packed, try --dequantize.",
            ) from error
    readers = ["transformers", *["compressed-tensors"] * bool(settings)]
    named = " and ".join(f"{name} {metadata.version(name)}" for name in readers)
    how = f"{named} read it a layer at a time, with no key missing or unused"
    return f"{how}; every weight reads back exactly; outputs compared with {origin}", worst


def _main(bundle: Bundle) -> str:
    return next(iter(bundle.manifest.functions))


@dataclass(frozen=True)
class _Unpacked(LazyTensor):
    """Some rows of a weight, as its compressor decodes them into the `model`'s type, in f32."""

    parts: Mapping[str, Tensor] = field(repr=False)
    scheme: Any
    model: Any
    start: int = 0

    def rows(self, start: int, stop: int) -> _Unpacked:
        return replace(self, shape=(stop - start, self.shape[1]), start=self.start + start)

    def chunks(self) -> Iterator[memoryview]:
        yield as_bytes(self.read())

    def read(self) -> Array:
        values: Array = self._decoded(self.start, self.start + self.shape[0]).float().numpy()
        return values

    def deferred(self) -> Tensor:
        return deferred.stored(self.shape, self.model, self._decoded)

    def _decoded(self, start: int, stop: int) -> Tensor:
        """In bands that fit in the CPU's cache."""
        first, step = (
            start - start % _ROWS,
            max(_BAND_ELEMENTS // self.shape[1] // _ROWS, 1) * _ROWS,
        )
        bands = [self._band(at, at + step) for at in range(first, stop, step)]
        return torch.cat(bands)[start - first : stop - first]

    def _band(self, start: int, stop: int) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor

        parts, weights = self.parts, self.scheme.weights
        height = len(parts.get("weight_packed", parts.get("weight")))
        stop, state = min(stop, height), {}
        shared = {
            "weight_zero_point": 32 // weights.num_bits,
            "weight_scale": (weights.block_structure or [1])[0],
        }
        for name, part in parts.items():
            if name == "weight_shape":
                state[name] = torch.tensor([stop - start, self.shape[1]])
            else:
                count = shared.get(name, 1)
                state[name] = deferred.rows(part, start // count, -(-stop // count))
        state["weight_scale"] = state["weight_scale"].to(self.model)
        compressor = BaseCompressor.get_value_from_registry(self.scheme.format)
        return compressor.decompress(state, self.scheme)["weight"].to(self.model)


def _unpacked(
    folders: ModelFolders, fields: Mapping[str, Any], settings: Any, tensors: dict[str, Tensor]
) -> dict[str, _Unpacked]:
    """The weights that the settings say are packed. Their parts are taken out of `tensors`."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import apply_quantization_config
    from transformers.integrations.compressed_tensors import get_experts_scheme

    config, model_class = load_architecture(folders, fields)
    with torch.device("meta"):
        model = model_class._from_config(config, attn_implementation="eager")
    parsed = transformers.CompressedTensorsConfig.from_dict(settings).quantization_config
    keys = sorted({key.removesuffix("_packed") for key in tensors})
    placed = [(key, slot) for key, slot, _ in destinations(model, keys) if slot]
    apply_quantization_config(model, parsed, show_progress=False)
    found = {}
    for key, slot in ((key, slot) for key, slot in placed if key.endswith(".weight")):
        scheme = getattr(model.get_submodule(slot.rpartition(".")[0]), "quantization_scheme", None)
        if EXPERT.fullmatch(key) and f"{key}_scale" in tensors:
            scheme = scheme or get_experts_scheme(parsed)
        if scheme is None:
            continue
        names = BaseCompressor.get_value_from_registry(scheme.format).compression_param_names(
            scheme
        )
        own = {name: key.removesuffix("weight") + name for name in names}
        if lacking := [each for each in own.values() if each not in tensors]:
            raise failure(lacking[0], "is missing, and its quantization_config needs it")
        parts = {name: tensors.pop(each) for name, each in own.items()}
        told = parts.get("weight_shape")
        shape = parts["weight"].shape if told is None else deferred.whole(told).tolist()
        found[key] = _Unpacked("float32", tuple(shape), parts, scheme, config.dtype)
    return found


def _require_every_key(
    folders: ModelFolders, fields: Mapping[str, Any], tensors: Mapping[str, Tensor], folder: Folder
) -> None:
    """transformers has no module for a draft head, and what the user left out must be missing."""
    config, model_class = load_architecture(folders, fields)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=dict(tensors), dtype=config.dtype, output_loading_info=True
    )
    apart = {slot or key for key, slot, _ in destinations(model, folder.left_out)} | folder.left_out
    if missing := sorted({*report["missing_keys"]} - apart):
        raise failure(some(missing), "is missing when transformers loads it")
    placed = {key for key, slot, _ in destinations(model, tensors) if slot}
    if unused := sorted(tensors.keys() - placed - folder.left_out):
        raise failure(some(unused), "isn't used when transformers loads it")


def _require_same_values(read: Mapping[str, Tensor], meant: Mapping[str, LazyTensor]) -> None:
    """A tolerance would miss a few wrong values among billions."""
    for key, tensor in meant.items():
        progress.report("check", doing=f"reading {key} back")
        record = getattr(tensor, "record", None)
        if key not in read or tuple(read[key].shape) != tensor.shape:
            raise failure(key, "is missing, or has another shape")
        if deferred.checksum(read[key]) != (record.checksum if record else tensor.checksum()):
            raise failure(key, "reads back with other values")


def _run(
    subject: ExportedFunction,
    folders: ModelFolders,
    fields: dict[str, Any],
    unpacked: Mapping[str, LazyTensor],
) -> tuple[float, str]:
    manifest = subject.bundle.manifest
    dtype = manifest.validation.precision or "float32"
    origin = CheckpointOrigin(
        folders=folders,
        profile=ModelProfile(
            config=fields, dtype=dtype, layers=(), largest_parameter=0, largest_whole=0
        ),
        pipeline=read_pipeline(folders.modules) if folders.modules else None,
        scheme=None,
        packed={},
        cast_to=None,
        files=frozenset(),
        buffers=frozenset(),
        adapted=frozenset(),
        left_out=(),
        versions={},
    )
    oracle = TransformersOracle(origin, (), (), unpacked)

    def answer(inputs: Mapping[str, Array]) -> dict[str, Array]:
        with progress.listening(lambda _: None):
            return oracle.answer([Query(subject.name, dict(inputs), wide=False)])[0]

    try:
        stored = stored_cases(subject.bundle) if manifest.validation.cases else []
        for case, inputs, values in stored:
            if case.name == SHORT_CASE:  # The only one that goes through every layer.
                rule, logits = bundle_rule(manifest), answer({n: inputs[n] for n in (IDS, MASK)})
                rows = values.reduced((), {})
                given = LOGITS, logits[LOGITS], rows, len(subject.function.stages)
                measures = measure_end_to_end(rule, case.name, *given)[0]
                worst = max(share(measure, LOGITS, case.name) for _, measure in measures)
                return worst, f"the bundle's reference values ({case.name})"
        expected = check.expected_of(subject)
        ran = [answer(case.inputs) for case in expected.cases]
        return check.judge(subject, expected, ran, in_f32=False), expected.origin
    finally:
        oracle.close()
