"""What every source becomes. Only its reference knows which kind of source it was.

A `Model` is small and picklable, and unpickling one imports neither JAX nor a framework.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.manifest import Frontend, Quality, Quantised
from hloflow.spec.options import Options
from hloflow.spec.signature import Record, StagedEffect, TensorSpec
from hloflow.spec.stacking import Stacking
from hloflow.spec.wiring import (
    Dimension,
    Layer,
    Length,
    Operand,
    Role,
    StagedFunction,
    State,
    TextInputs,
)
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.cache import Cache
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.origin import Origin


@dataclass(frozen=True)
class ReadRequest:
    """What a reader is asked for."""

    source: str
    """An absolute path, an object-store URL, or `hf://org/name@commit`."""
    options: Options
    cache: Cache
    weightless: bool = False
    """Only a plan is wanted: fetch no weights, and let absent ones be `AbsentTensor`s."""
    among: str | None = None
    """The name of the function that is read, if others are too. They may use what it doesn't."""


@dataclass(frozen=True)
class Repeat:
    """A layer that a module leaves out, as it is the same program as one that the module has."""

    layer: str
    after: str
    """The layer whose output it takes."""
    like: str
    names: Mapping[str, str]
    """Its own weights and cache, for those of the layer that it is like."""


@dataclass(frozen=True)
class Function:
    """One StableHLO function whose weights are arguments."""

    module: bytes = field(repr=False)
    """MLIR bytecode. Its public `main` takes `arguments` and returns `outputs`, then `probes`."""
    arguments: tuple[Operand, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    probes: tuple[str, ...] = ()
    """Names of inner values that the reference can report too. They aren't shipped as outputs.

    An op of `main` may also carry its own name in the attribute `hloflow.probe`; its result `k`
    is then the probe `NAME#k`.
    """
    layers: tuple[Layer, ...] = ()
    """The source's own layers in running order, where it has them."""
    role: Role = "plain"
    sizes: Mapping[str, int] = field(default_factory=dict)
    state: tuple[State, ...] = ()
    lengths: tuple[Length, ...] = ()
    ignored: tuple[tuple[int | None, ...], ...] = ()
    size_of: str | None = None
    dimensions: tuple[Dimension, ...] = ()
    text: TextInputs | None = None
    """These eight are as in `StagedFunction`."""
    repeats: tuple[Repeat, ...] = ()
    """In running order. Cutting puts them back, with a stage for each."""


@dataclass(frozen=True)
class Query:
    """One run of the source."""

    function: str
    inputs: Arrays
    wide: bool
    """Compute in f32, on the shipped weights upcast; otherwise in the shipped precision."""
    probes: frozenset[str] = frozenset()
    left_out: frozenset[str] = frozenset()
    """Layers to skip, each of which passes on what the layer before gave."""


class SourceLayer(Record):
    """What the source itself says of one of its layers."""

    kind: str
    """A digest of what it does, apart from its weights' values."""
    weights: dict[str, str]
    """By its role in the layer, each weight's name."""


class Oracle(ABC):
    """Runs the source in its own framework, for the expected values.

    It lives in a child process.
    """

    def examples(self) -> Arrays | None:
        """Inputs of the main function that came with the source, if it has any."""
        return None

    def runs(self, function: str) -> bool:
        """Whether it has a function at the sizes that the name gives."""
        return True

    def windows(self) -> set[int]:
        """For a language model, how far back its layers may look, where they have a limit."""
        return set()

    def has_indexer(self) -> bool:
        """Whether a language model picks its keys by counting the real tokens."""
        return False

    def layers(self) -> dict[str, SourceLayer]:
        """Those that the last `advance` ran, for a reference that has layers."""
        return {}

    def read_through(self, query: Query, rows: Array) -> Array:
        """A language model's logits at these `rows` of a text that may fill its context."""
        raise NotImplementedError

    @abstractmethod
    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        """For each query, its outputs and those of its probes that exist, by name.

        A function whose meaning depends on its types' widths answers a wide query with `{}`.
        """

    def advance(
        self, queries: Sequence[Query], until: frozenset[str], last: bool, state: Arrays
    ) -> tuple[list[Arrays], Arrays | None]:
        """`answer`, but only as far as the probes in `until`, unless it is the `last` stretch.

        It goes on from the `state` that an earlier call with the same queries gave, in any process,
        and gives the state in turn: None if it went to the end. It gives only what is new.
        """
        return self.answer(queries), None

    @abstractmethod
    def checksums(self, names: Collection[str] | None = None, last: bool = True) -> dict[str, str]:
        """`digests.checksum` of each weight as the framework reads it, in the shipped type.

        Keys are those of `Model.weights`. One that ships packed goes by the name of its `values`,
        and is decoded to f32. A weight with no independent reading is left out. Only an oracle that
        `resumes` is asked for some `names` at a time.
        """

    def close(self) -> None:  # noqa: B027
        """Release what was kept between calls."""


@dataclass(frozen=True)
class Rounding:
    """What it takes to run the source as it was before `--dtype` or `--quantize`."""

    saved: Mapping[str, LazyTensor]
    """In f32, each weight that `--dtype` rounds."""
    others: tuple[str, ...]
    """Those of them that no matmul takes."""
    as_computed: Mapping[str, LazyTensor]
    """Those that ship as they were saved and that the model then rounds: rounded, in f32."""
    judged_on_text: bool
    """Whether `--max-kl` judges what quantising costs."""


@dataclass(frozen=True)
class Reference:
    """An oracle that hasn't been started, so that planning imports no framework."""

    description: str
    """For the report: what computes the values, and anything it shares with our reader."""
    peak_bytes: int
    """The most anonymous memory that weights take during `answer`, imports aside."""
    start: Callable[..., Oracle] = field(repr=False)
    resumes: bool = False
    """Whether its oracle can stop part of the way, for another to go on."""
    layers: tuple[str, ...] = ()
    """If it can stop only between layers, their names. It can also leave those out."""
    original: Callable[[], Oracle] | None = field(default=None, repr=False)
    """For a checkpoint, the model as it was saved, in f32: what quality is measured against."""
    quantised: Mapping[str, tuple[LazyTensor, LazyTensor]] = field(default_factory=dict, repr=False)
    """The f32 values that take the place of some weights, each with our reading of that weight."""
    rounding: Rounding | None = field(default=None, repr=False)
    unpacked_bytes: int = 0
    """What it unpacks into temporary files and keeps, so that all its work needs one worker."""

    several: bool = False
    """Whether each function has an oracle of its own, which `start` then takes by name."""

    def of(self, function: str) -> Reference:
        """With the examples and the checksums of that function."""
        return replace(self, start=partial(self.start, function=function)) if self.several else self

    def on(self, values: Mapping[str, LazyTensor], weights: Mapping[str, LazyTensor]) -> Reference:
        """Running on quantised `values`. Its checksums are still those of the `weights`."""
        return replace(
            self,
            description=f"{self.description}, on the quantised values",
            start=partial(self.start, quantised=values),
            quantised={name: (values[name], weights[name]) for name in values},
        )


@dataclass(frozen=True)
class StoredValues:
    """The reference of a source that is a bundle: the values that it carries."""

    bundle: Bundle


@dataclass(frozen=True)
class Programs:
    """Functions, cut into stages."""

    functions: Mapping[str, StagedFunction]
    portable: Mapping[str, bytes] = field(repr=False)
    """Each distinct stage's StableHLO, by digest."""
    precision: str | None
    """The half-precision type that they compute in, if any."""
    working: Mapping[str, int] = field(repr=False)
    """By program, the most that its inner values take at once, in f32, if nothing is fused."""
    kernels: tuple[str, ...]
    """Custom calls that only an accelerator runs."""
    effects: tuple[StagedEffect, ...]
    partitions: int
    """How many devices run each stage together."""
    splits: Mapping[str, tuple[tuple[int, ...] | None, ...]] = field(repr=False)
    """By program, the parts along each dimension of each argument that is split."""
    in_place: Mapping[str, frozenset[int]] = field(repr=False)
    """By program, the bf16 arguments that XLA's CPU back end uses without an f32 copy."""

    def working_bytes(self, *functions: StagedFunction) -> int:
        """The most for any stage of these functions, or else of all."""
        stages = (s for function in functions or self.functions.values() for s in function.stages)
        return max(self.working[stage.program] for stage in stages)


@dataclass(frozen=True)
class LowRankUpdate:
    """What an adapter adds to a weight: `scale * b @ a`, or that transposed."""

    a: LazyTensor
    b: LazyTensor
    scale: float
    transposed: bool
    magnitude: LazyTensor | None = None
    """For DoRA, the length that each output's weights are then given."""
    experts: int = 1
    """Expert `e` has the `e`th run of the rows of `a`, and every `experts`th column of `b`."""
    place: tuple[int, int] | None = None
    """For a weight that is only a part of one expert's: that expert, and its first row there."""


@dataclass(frozen=True)
class TrainedRows:
    """The rows that an adapter has trained for some tokens, which take the place of the base's."""

    tokens: tuple[int, ...]
    values: LazyTensor


@dataclass(frozen=True)
class Transforms:
    """What `transform` has yet to do to a model's weights, which are named here."""

    castable: frozenset[str] = frozenset()
    """Those that --dtype applies to."""
    rounded_in_use: frozenset[str] = frozenset()
    """Others, which the model itself rounds to that type as it computes."""
    replacements: Mapping[str, LazyTensor] = field(default_factory=dict)
    """Those that an adapter carries whole."""
    updates: Mapping[str, LowRankUpdate | TrainedRows] = field(default_factory=dict)
    ties: Mapping[str, str] = field(default_factory=dict)
    """Those that the config ties to another, and that other. Only their values can confirm it."""
    compare_ties: bool = True
    """A plan reads no weights, so it assumes that the config's ties hold."""
    trained: frozenset[str] = frozenset()
    """The trained weights, in which a NaN is always an error."""
    names_tell_infinities: bool = False
    """Only a transformers model's names show which weights may be infinite."""


def shipped_type(stored: str, asked: str | None) -> str:
    """The type of a weight after --dtype. Integers, booleans and quantised floats keep theirs."""
    return asked if asked and stored in dtypes.CASTABLE else stored


@dataclass(frozen=True)
class LeftOut:
    """A checkpoint's tensors that the whole model has and the bundle doesn't, such as a tower."""

    tensors: Mapping[str, LazyTensor]
    transforms: Transforms = field(default=Transforms(), repr=False)
    """What an adapter does to them, until `transform` has done it."""
    checksums: Mapping[str, str] = field(default_factory=dict)
    """Taken by `read_model`. A source that is a bundle has only these."""


@dataclass(frozen=True)
class Model:
    """A source, read: programs, lazy weights, and where they came from."""

    kind: str
    """What the source is, in a few words: `Hugging Face llama`, `StableHLO bytecode`."""
    functions: Mapping[str, Function]
    """The main function comes first."""
    weights: Mapping[str, LazyTensor]
    """Under the source's own names, as stored until `transform` makes them those that ship."""
    origin: Origin = field(repr=False)
    frontend: Frontend = "stablehlo"
    transforms: Transforms = field(default=Transforms(), repr=False)
    buffers: frozenset[str] = frozenset()
    """Weights that the model computes and that no checkpoint holds, such as RoPE's frequencies."""
    assets: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Small files that the bundle carries under `assets/`, such as the model's config."""
    notes: tuple[str, ...] = ()
    """What the user should know, a sentence each."""
    programs: Programs | None = None
    """Set, in place of `functions`, by a source that is already cut."""
    tied: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The source's tensors that ship as another, which has the same values."""
    stacked: Mapping[str, Stacking] = field(default_factory=dict, repr=False)
    """The weights whose layers are brought together, which changes their shapes."""
    whole_loops: tuple[str, ...] = ()
    """Those of the `notes` that describe a loop over layers which no stage can be cut from."""
    left_out: LeftOut | None = field(default=None, repr=False)
    """Set for a Hugging Face checkpoint."""
    unrounded: Mapping[str, LazyTensor] = field(default_factory=dict, repr=False)
    as_computed: Mapping[str, LazyTensor] = field(default_factory=dict, repr=False)
    """`Rounding.saved` and `Rounding.as_computed`."""
    unused: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """For a function that is read `among` others: the tensors that it leaves, and what each is."""
    quantised: Quantised | None = field(default=None, repr=False)
    quality: Quality | None = field(default=None, repr=False)
    """These two are a source bundle's, and hold for as long as its weights stay."""
