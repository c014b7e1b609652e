"""Where a model came from, as plain data. A reader writes it, and a reference is made from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from hloflow.spec.options import Options
from hloflow.spec.signature import Record
from hloflow.spec.stacking import Stacking
from hloflow.spec.wiring import Operand
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.checkpoints.stock_readers import seeks_rows
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.locate.model_folder import ModelFolders

if TYPE_CHECKING:
    from hloflow.ir.scan.skeleton import Payload

EMBEDDING = "sentence_embedding"
"""The output that a `SentencePipeline` adds."""


class SentenceStep(Record):
    """One module after the transformer."""

    name: str
    """Such as `2_Dense`, which starts the names of its weights."""
    kind: str
    settings: dict[str, Any]


class SentencePipeline(Record):
    """What sentence-transformers does with a transformer's output."""

    steps: tuple[SentenceStep, ...]
    width: int | None
    """How much of the embedding is kept, if the model is saved with a `truncate_dim`."""


class ModelProfile(Record):
    """What a transformers model turned out to be when it was built."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    config: dict[str, Any]
    """With the class and the sizes that an adapter or `modules.json` gave it."""
    dtype: str
    """The type that it computes in."""
    layers: tuple[str, ...]
    largest_parameter: int
    """In elements."""
    largest_whole: int
    """The most elements of one weight that the reference holds at once, blocks of rows aside."""
    transposed: tuple[str, ...] = ()
    """The packed keys whose module holds the transpose of what is stored."""
    kept: dict[str, str] = {}  # noqa: RUF012  (pydantic copies it)
    """The keys that `--dtype` doesn't round, each with the type that the model computes with."""


@dataclass(frozen=True)
class CheckpointOrigin:
    """A Hugging Face checkpoint."""

    folders: ModelFolders
    profile: ModelProfile = field(repr=False)
    pipeline: SentencePipeline | None
    scheme: Mapping[str, Any] | None
    """Its `quantization_config`."""
    packed: Mapping[str, tuple[int, ...]] = field(repr=False)
    """The shape of each weight that is stored in that scheme."""
    cast_to: str | None
    """The type that every weight is rounded to, if they don't ship as they are stored."""
    files: frozenset[FileInfo]
    buffers: frozenset[str]
    adapted: frozenset[str]
    """The weights that an adapter changes, and that no file therefore holds."""
    left_out: tuple[str, ...]
    """The adapter's keys that the user left out."""
    versions: Mapping[str, str]
    allowed: tuple[str, ...] = ()
    """The checks that the user has turned off."""


@dataclass(frozen=True)
class Container:
    """Where a module is, and what the file around it says about calling it.

    Positions count the module's arguments after the platform index and JAX's tokens.
    """

    span: ByteRange
    name: str
    """What messages call it."""
    kind: str | None = None
    platforms: tuple[str, ...] = ()
    positions: tuple[int, ...] | None = None
    """Each argument's place in the exported function, which may have had others that it ignored."""
    ignored: tuple[tuple[int | None, ...], ...] = ()
    """The shapes of those."""
    inputs: Mapping[int, str] = field(default_factory=dict)
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    bound: Mapping[int, str] = field(default_factory=dict)
    """The arguments that take one of `variables`."""
    variables: Mapping[str, LazyTensor] = field(default_factory=dict)
    outputs: Mapping[int, str] = field(default_factory=dict)
    checkpoint_keys: Mapping[str, str] = field(default_factory=dict)
    """For a SavedModel: what its checkpoint calls each variable."""
    captured: Mapping[str, ByteRange] = field(default_factory=dict)
    """For a SavedModel: the `TensorProto` of each weight that is a constant of its graph."""
    arrays: Mapping[str, str] = field(default_factory=dict)
    """For torch_xla's folder: the URL of each variable's NumPy file."""
    assigned: Mapping[int, int] = field(default_factory=dict)
    """The results that are stored in a variable after the call, and that variable's argument."""
    unused: Mapping[str, str | None] = field(default_factory=dict)
    """The variables that the module doesn't take, and what each is, where that is known."""


@dataclass(frozen=True)
class Invocation:
    """How the module is called: the choices that our reading and the reference's must share."""

    entry: str
    platform: int | None
    """The value of the first argument, in a module that was exported for several platforms."""
    shapes: Mapping[int, tuple[int, ...]]
    """The shapes given to dynamic arguments, by position."""
    dropped: frozenset[int]
    """The results that only hand a variable back unchanged, by position."""


@dataclass(frozen=True)
class ModuleOrigin:
    """A StableHLO module."""

    container: Container
    invocation: Invocation
    module: bytes = field(repr=False)
    """With its constants lifted and its ops named, but neither unrolled nor cut."""
    arguments: tuple[Operand, ...]
    declared: int
    """How many of `arguments` the source itself has."""
    outputs: tuple[str, ...]
    loops: frozenset[str]
    """The loops whose trips have probes of their own. `L.j` is op `j` of the loop `L`'s body."""
    layered: frozenset[str]
    """The weights of which each layer takes a row."""
    stacked: Mapping[str, Stacking]
    """Those of them that the bundle stores in another order. The reference's checksums follow."""
    largest_whole: int
    """The bytes of the largest weight, or row of one, that can't be used a block at a time."""
    conversions: Mapping[str, tuple[Operand, str]]
    """The probes that are just a weight in another type."""
    weights: Mapping[str, LazyTensor]
    """As they are stored."""
    payloads: tuple[Payload, ...]
    """The constants that our scanner found, lifted or not."""
    lifted: Mapping[str, int]
    """The weights that are one of those, and which."""
    places: Mapping[int, int]
    """For a payload that is a constant op, its place among the file's constants."""
    checkpoint: str | None
    bound: frozenset[str]
    """The weights that come from a checkpoint."""

    @cached_property
    def unpacked(self) -> frozenset[str]:
        """The stacks whose layers can't be read one at a time where they lie."""
        return frozenset(
            n for n in self.layered if n in self.stacked or not seeks_rows(self.weights[n])
        )


@dataclass(frozen=True)
class PythonOrigin:
    """A factory or a `.pt2` file, which can make its model again in another process."""

    source: str
    options: Options
    version: str
    """Its framework's."""
    keys: Mapping[str, str] = field(repr=False)
    """The weight that each of the model's parameters and buffers is."""


@dataclass(frozen=True)
class TorchOrigin(PythonOrigin):
    layers: tuple[str, ...]
    stored_bytes: int


@dataclass(frozen=True)
class JaxOrigin(PythonOrigin):
    lowered: ModuleOrigin


@dataclass(frozen=True)
class BundleOrigin:
    bundle: Bundle
    swapped: Mapping[str, LazyTensor] | None = field(default=None, repr=False)
    """The weights that take the place of its own, as they are stored."""


@dataclass(frozen=True)
class FunctionOrigin:
    """One size of one of a source's functions, which was read as if it were the whole source."""

    origin: Origin
    names: Mapping[str, str] = field(repr=False)
    """For its own name of each weight, the model's. A size that isn't stored may have others."""
    weights: Mapping[str, LazyTensor] = field(repr=False)
    """By its own names, as they were read."""


@dataclass(frozen=True)
class SeveralOrigins:
    """A source with several functions or sizes."""

    functions: Mapping[str, FunctionOrigin]
    """It also has the sizes at which only the source is run."""


Origin = CheckpointOrigin | ModuleOrigin | TorchOrigin | JaxOrigin | BundleOrigin | SeveralOrigins
