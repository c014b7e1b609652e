"""PyTorch's distributed checkpoints, read without PyTorch. Only the model's tiles are touched.

`.metadata` is a pickle. Each class that it may name becomes a plain record, so nothing of it runs.
"""

from __future__ import annotations

import functools
import io
import itertools
import json
import pickle
import posixpath
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Shape
from hloflow.spec.errors import InputError
from hloflow.spec.options import MIXED_SAVES
from hloflow.spec.sizes import GIB, MIB, format_size
from hloflow.storage.checkpoints.torch import DAMAGE, read_saved_tensor
from hloflow.storage.formats.safetensors_format import read_annotated, refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.byte_ranges import ByteRange, Window
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.tiles import Tile, TiledTensor

METADATA, DATA = ".metadata", ".distcp"
_OF_A_RANK = re.compile(r"__\d+\.metadata")
"""With `use_collectives=False`, each rank describes its own tiles, and there is no `.metadata`."""

SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
"""What each rank writes in the safetensors variant, which has no other metadata."""

FOLDERS = ("", "pytorch_model_fsdp_0", "pytorch_model_fsdp", "sharded")
"""Where one may lie in a checkpoint's folder. accelerate and torchtitan use the last three."""

_MOST_METADATA_BYTES = GIB
_LONGEST_PAUSE, _SLOWEST_COPY = 600, 5 * MIB
"""Between two files of one save: seconds, plus the later one's size at so many bytes a second."""

_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed._shard.sharded_tensor.metadata": ("TensorProperties", "MEM_FORMAT_ENCODING"),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}
_MODEL = re.compile(r"module|state_dict|model(_state(_dict)?)?")
_TRAINING = re.compile(
    r"opt(im(i[sz]er)?)?s?(_state(_dict)?)?|(lr_)?schedulers?|data_?loader|train_state|rng(_state)?"
)


def is_entry(file: FileInfo) -> bool:
    name = posixpath.basename(file.url)
    return name == METADATA or bool(SHARD.fullmatch(name) or _OF_A_RANK.fullmatch(name))


def find_entry(url: str) -> FileInfo | None:
    """The file that stands for the distributed checkpoint in a folder, if it has one."""
    for folder in (files.join(url, name).rstrip("/") for name in FOLDERS):
        names = sorted(files.top_level(folder))
        own = [name for name in names if name == METADATA or _OF_A_RANK.fullmatch(name)][:2]
        own = own or [name for name in names if SHARD.match(name)][:1]
        found = list(filter(None, (files.stat(files.join(folder, name)) for name in own)))
        if found:  # A save of one kind leaves the metadata of the other kind where it is.
            return max(found, key=lambda f: f.modified) if own[0] == METADATA else found[0]
    return None


def refuse_unfinished(url: str, listed: Iterable[str]) -> None:
    """For a folder in which no entry was found."""
    if any(path.endswith(DATA) and posixpath.dirname(path) in FOLDERS for path in listed):
        raise InputError(
            f"{url} has the tiles of a distributed checkpoint, and not its {METADATA}",
            "That hidden file is written last. Wait for it, or copy the folder again with it.",
            incomplete=True,
        )


def refuse_mixed(data: Iterable[FileInfo]) -> None:
    """Refuse ranks' files of different saves.

    Only their times show that, as ranks write together.
    """
    for earlier, later in itertools.pairwise(sorted(data, key=lambda file: file.modified)):
        pause = later.modified - earlier.modified
        if earlier.modified and pause > _LONGEST_PAUSE + later.size / _SLOWEST_COPY:
            raise InputError(
                f"{later.url} was written {pause / 3600:.1f} hours after {earlier.url}, so they "
                "look like parts of different saves",
                "Copy or save the whole checkpoint again, into an empty folder.",
                f"If they are of one save, and were copied at different times, pass --allow "
                f"{MIXED_SAVES}.",
            )


def files_of(entry: FileInfo) -> dict[str, FileInfo]:
    listed = files.list_files(posixpath.dirname(entry.url)).items()
    own = ((name, file) for name, file in listed if "/" not in name)
    if entry.url.endswith(METADATA):
        return {name: file for name, file in own if name.endswith((METADATA, DATA))}
    return {name: file for name, file in own if SHARD.fullmatch(name)}


@dataclass(frozen=True)
class SavedTile(LazyTensor):
    """A tile as a rank wrote it. Where its bytes start is found only when they are wanted."""

    span: ByteRange
    key: str

    @property
    def zipped(self) -> bool:
        """Whether `torch.save` wrote it, and not safetensors."""
        return _starts_as_zip(self.span.file, self.span.offset)

    def located(self) -> LazyTensor:
        try:
            tensor = _located(self)
            if (tensor.dtype, tensor.shape) == (self.dtype, self.shape):
                return tensor
            cause = f"it is {dtypes.describe(tensor.dtype, tensor.shape)} there"
        except DAMAGE as error:
            cause = str(error)
        raise InputError(
            f"a tile of {self.key} in {self.span.file.url} isn't what its metadata says: {cause}",
            "The file is damaged, or of another save. Save the checkpoint again.",
        )

    def chunks(self) -> Iterator[memoryview]:
        return self.located().chunks()

    def rows(self, start: int, stop: int) -> LazyTensor:
        return self.located().rows(start, stop)

    def read(self) -> Array:
        return self.located().read()


@functools.lru_cache(1024)
def _starts_as_zip(file: FileInfo, offset: int) -> bool:
    return Window(ByteRange(file, offset, 4)).read(4) == b"PK\x03\x04"


_headers = functools.lru_cache(16)(read_annotated)


@functools.lru_cache(1024)
def _located(tile: SavedTile) -> LazyTensor:
    if tile.zipped:
        return read_saved_tensor(tile.span)
    return _headers(tile.span.file, tile.span.offset)[0][tile.key]


def read_distributed(entry: FileInfo) -> dict[str, TiledTensor]:
    folder = posixpath.dirname(entry.url)
    try:
        read = _described if entry.url.endswith(METADATA) else _self_described
        return read(entry, folder, files_of(entry))
    except DAMAGE as error:
        raise InputError(
            f"{entry.url} is truncated, damaged or not a distributed checkpoint's: {error}",
            "Wait until it is fully written, or save it again.",
            incomplete=isinstance(error, EOFError) or "truncated" in str(error),
        ) from None


def _self_described(
    _: FileInfo, folder: str, held: Mapping[str, FileInfo]
) -> dict[str, TiledTensor]:
    tiles: dict[str, list[Tile]] = defaultdict(list)
    with ThreadPoolExecutor(8) as pool:
        for tensors, told in pool.map(read_annotated, held.values()):
            placed = json.loads(told["DCP_SHARDING_INFO"])
            for key, raw in tensors.items():
                tile = SavedTile(raw.dtype, raw.shape, ByteRange.whole(raw.file), key)
                tiles[key].append(Tile(_sizes(placed[key]["saved_offsets"]), tile))
    found: dict[str, TiledTensor] = {}
    for key, own in tiles.items():
        sides = zip(*(tile.box for tile in own), strict=True)
        shape = tuple(max(side.stop for side in axis) for axis in sides)
        found[key] = TiledTensor.of(key, folder, own[0].tensor.dtype, shape, own)
    return found


class _Record:
    state: Any = None

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    def __init__(self, file: FileInfo) -> None:
        if file.size > _MOST_METADATA_BYTES:
            raise InputError(f"{file.url} is over {format_size(_MOST_METADATA_BYTES)}, the limit")
        refuse_lfs_pointer(file.url, content := files.read_bytes(file.url))
        super().__init__(io.BytesIO(content))
        self._url = file.url

    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return type(name, (_Record,), {})  # Fresh, as a pickle can set what it is given.
        if module == "torch" and name in dtypes.BY_NAME:
            return name
        if (module, name) == ("torch", "Size"):
            return lambda sizes: tuple(sizes)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        raise InputError(
            f"{self._url} holds more than metadata: unpickling it would run {module}.{name}",
            "If you trust it, consolidate it with PyTorch, and save the result with safetensors.",
        )


def _described(
    entry: FileInfo, folder: str, held: Mapping[str, FileInfo]
) -> dict[str, TiledTensor]:
    ranks = [file for name, file in sorted(held.items()) if _OF_A_RANK.fullmatch(name)]
    paths: dict[str, Any] = {}
    described: dict[str, Any] = {}
    places: dict[str, dict[tuple[Shape, Shape], Any]] = defaultdict(dict)
    for file in ranks if entry.url in (rank.url for rank in ranks) else [entry]:
        told = _MetadataUnpickler(file).load().state
        stored = {
            (index.state["fqn"], tuple(index.state.get("offset") or ())): place.state
            for index, place in told["storage_data"].items()
        }
        for key, own in ((k, v.state) for k, v in told["state_dict_metadata"].items() if v.state):
            paths[key], described[key] = (told.get("planner_data") or {}).get(key, (key,)), own
            for chunk in own["chunks"]:
                corner, shape = (_sizes(chunk.state[field]) for field in ("offsets", "sizes"))
                if 0 not in shape and (place := stored.get((key, corner))):
                    places[key].setdefault((corner, shape), place)  # Each rank saves its replica.
    found: dict[str, TiledTensor] = {}
    for key, name in _model_names(paths).items():
        dtype = dtypes.named(described[key]["properties"].state[0]).name
        tiles = [
            Tile(corner, SavedTile(dtype, shape, _span(name, folder, place, held), key))
            for (corner, shape), place in places[key].items()
        ]
        found[name] = TiledTensor.of(name, folder, dtype, _sizes(described[key]["size"]), tiles)
    if not found:
        raise InputError(
            f"{folder} holds no tensor of a model", "Name the model's folder, not the optimiser's."
        )
    return found


def _sizes(given: Any) -> Shape:
    if not all(type(size) is int and size >= 0 for size in given):
        raise ValueError("a tensor has a shape or offset that isn't a whole number")
    return tuple(given)


def _span(
    name: str, folder: str, place: Mapping[str, Any], held: Mapping[str, FileInfo]
) -> ByteRange:
    if transforms := place.get("transform_descriptors"):
        raise InputError(
            f"{name} in {folder} was written through {transforms[0]}, which isn't read",
            "Save the checkpoint without that extension.",
        )
    path, (offset, length) = place["relative_path"], _sizes((place["offset"], place["length"]))
    if path not in held or held[path].size < offset + length:
        raise InputError(
            f"a tile of {name} is missing from {folder}: {path} "
            + ("is cut short" if path in held else "isn't there"),
            "Copy every rank's file, or wait until the checkpoint is fully written.",
            incomplete=True,
        )
    return ByteRange(held[path], offset, length)


def _model_names(paths: Mapping[str, Any]) -> dict[str, str]:
    """The keys that aren't training state, each with its name inside the model's own dict."""
    nests = {key: tuple(map(str, path[:-1])) for key, path in paths.items()}
    nests = {key: nest for key, nest in nests.items() if not any(map(_TRAINING.fullmatch, nest))}
    named = [nest for nest in set(nests.values()) if nest and _MODEL.fullmatch(nest[-1])]
    outermost = [nest for nest in named if len(nest) == min(map(len, named))]
    candidates = outermost or list(set(nests.values()))
    model = candidates[0] if len(candidates) == 1 else None
    names = {key: str(paths[key][-1]) if nest == model else key for key, nest in nests.items()}
    return names if len(set(names.values())) == len(names) else {key: key for key in names}
