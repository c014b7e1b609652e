"""`manifest.json`: what a bundle holds. A folder is a bundle only when it has one."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from hloflow.spec import digests, dtypes
from hloflow.spec.layout import Layout
from hloflow.spec.packing import Packing, part_name
from hloflow.spec.signature import Record, StagedEffect, optional
from hloflow.spec.stacking import Stacking
from hloflow.spec.wiring import StagedFunction, all_stages, is_traced

FORMAT_VERSION = 5
"""The one that is written. `migration.py` reads the earlier ones."""

READER = 2
"""Rises when some source is read, cut or named otherwise than before."""

MANIFEST = "manifest.json"
RUN_RECORD, VALIDATION_RECORD = "reports/run.json", "reports/validation.json"
LONG_TEXT = "reference/long-text.npz"
"""For `validate --endpoint`: token ids, and the source's logits at some of their positions."""

PASSED = "run and passed"
NOT_RUN = "compiled, not run"

Products = Literal["full", "as written", "fast"]
"""How f32 products are compiled: never rounded, as each asks, or all at the device's default."""

Frontend = Literal["pytorch", "stablehlo"]
"""Whether hloflow lowered the programs from PyTorch, or was given them as StableHLO."""

_SEAL = re.compile(rb'\A\{\n "digest": "([0-9a-f]{64})",\n')
_FIELDS = (b'"format_version"', b'"source_kind"', b'"recipe"', b'"weights_digest"')


def reads_as_ours(data: bytes) -> bool:
    """Whether it has most of the marks of our manifests, as one that was edited still does."""
    return bool(_SEAL.match(data)) + sum(field in data for field in _FIELDS) >= 3


def seal_of(data: bytes) -> str | None:
    """A manifest's own digest, if the rest of it matches that."""
    seal = _SEAL.match(data)
    intact = seal and digests.digest(data[seal.end() :]).encode() == seal[1]
    return seal[1].decode() if seal and intact else None


def products_for(matmul_precision: str, frontend: Frontend) -> Products:
    """An export's author may have asked for a precision. A PyTorch model's is only our own."""
    if matmul_precision != "fast":
        return "full"
    return "fast" if frontend == "pytorch" else "as written"


def _inside(path: str) -> str:
    if any(part in ("", ".", "..") for part in path.split("/")) or re.search(r"[\\\0]|://", path):
        raise ValueError(f"the path {path!r} leads outside the bundle")
    return path


RelativePath = Annotated[str, AfterValidator(_inside)]


class FileRecord(Record):
    size: int
    digest: str
    """BLAKE3 of the file."""


class Weight(Record):
    """A stored tensor."""

    dtype: str
    shape: tuple[int, ...]
    checksum: str
    """XXH3-128 of its C-ordered, little-endian bytes, whichever the store."""
    path: RelativePath
    """Its safetensors file, or its zarr array's folder."""
    offset: int | None = None
    """In a safetensors file, where its bytes start."""
    blocks: str | None = Field(default=None, exclude_if=lambda blocks: not blocks, repr=False)
    """For a large tensor in a safetensors file, the XXH3-64 of each MiB, joined as hex."""
    chunks: tuple[int, ...] | None = None
    """In a zarr store, the shape of its chunks."""
    buffer: bool = False
    """Whether the model computes it, so that no checkpoint holds it."""
    split: tuple[int, ...] | None = optional()
    """Into how many equal parts each dimension is cut, where devices hold only a part each."""

    @property
    def nbytes(self) -> int:
        return dtypes.byte_size(self.dtype, self.shape)


class Memory(Record):
    """The compiler's own figures for one call, per device."""

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    code_bytes: int
    alias_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        held = self.argument_bytes + self.output_bytes - self.alias_bytes
        return held + self.temporary_bytes + self.code_bytes


class Build(Record):
    """What an executable was built with and for. It loads only where these hold."""

    versions: dict[str, str]
    device: str
    features: tuple[str, ...] = ()
    """For a CPU, the instruction set extensions that the code may use."""
    products: Products | None = optional()
    """For an accelerator, how f32 products were compiled."""


class Executable(Record):
    target: str
    program: str
    path: RelativePath
    build: Build
    memory: Memory


class CompiledOnDevice(Record):
    """A program with no stored executable for a target, since only the device can make one."""

    target: str
    program: str
    reason: str
    memory: Memory
    """From compiling with no device, which leaves out the scratch space of what it chooses."""


class Case(Record):
    """Inputs under `reference/`, and what the source gave for them."""

    name: str
    function: str
    inputs: RelativePath
    values: RelativePath
    left_out: dict[str, str] = Field(default_factory=dict, exclude_if=lambda own: not own)
    """The stages that it skips, each with the stage that it is like."""


class Validation(Record):
    status: Literal["passed", "skipped"]
    targets: dict[str, str]
    """For each target, `run and passed` or `compiled, not run`."""
    reference: str | None = None
    """What computed the reference values."""
    carried_over: bool = optional(False)
    """Whether they are those of the bundle that this one was made from, as `reference` says."""
    rtol: float | None = None
    atol: float | None = None
    """Set only where the user replaced the tolerance rule."""
    precision: str | None = None
    """The half-precision type that the programs compute in, if any."""
    cases: tuple[Case, ...] = ()
    weights_digest: str | None = None
    """The digest of the weights' checksums when the reference values were taken."""


class JobRecord(Record):
    """What the bundle was made from, without paths, so that a rerun recognises it."""

    source_kind: str
    """For people to read."""
    frontend: Frontend
    options: dict[str, Any]
    implied: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda own: not own)
    """Options that held for the job although `options` doesn't list them."""
    versions: dict[str, str]
    recipe: str
    """A digest of the options, programs and weight types: all but the weights' values."""
    reader: int = optional(1)
    """`READER` at the time. Under another, the same source may have another recipe."""

    @property
    def products(self) -> Products:
        return products_for(self.options.get("matmul_precision", "full"), self.frontend)


class RunRecord(Record):
    """What differs from one run of a job to the next. Nothing that is reproducible holds it."""

    source: str
    step: int | None = None
    """The training step, where it is known."""
    finished: datetime
    seconds: float | None = None
    """From the start of reading the source."""
    saved: datetime | None = optional()
    """When the last of the source's files was written."""
    labels: dict[str, str] = Field(default_factory=dict)
    worst_share: float | None = None
    """The largest validation error, as a share of its bound."""


class Quality(Record):
    """How well a language model predicts a text, which isn't stored."""

    perplexity: float
    loss: float
    """Its logarithm: the mean cross-entropy of a token, in nats."""
    tokens: int
    """Those that were predicted."""
    window: int
    """The most tokens that the model was given at once."""
    text: str
    """A digest of the text."""
    built_in_text: bool = optional(False)
    mean_kl: float | None = optional()
    """From the original model's prediction of a token to the bundle's, in nats."""
    p99_kl: float | None = optional()
    top1: float | None = optional()
    """The share of tokens for which both have the same likeliest one."""
    source_perplexity: float | None = optional()
    max_kl: float | None = optional()
    """The limit that `mean_kl` was held to."""
    layers: dict[str, float] | None = optional()
    """By stage, the relative error that it adds when it is given the original's input."""

    def rows(self) -> list[tuple[str, str]]:
        """In words."""
        text = "the built-in text" if self.built_in_text else "--eval-text"
        over = f"over {self.tokens} token{'s' * (self.tokens != 1)} of {text}"
        if self.mean_kl is None:
            return [("perplexity", f"{self.perplexity:.4g}, {over}")]
        limit = "" if self.max_kl is None else f" (at most {self.max_kl:g})"
        return [
            ("KL divergence", f"mean {self.mean_kl:.3g}{limit}, 99th percentile {self.p99_kl:.3g}"),
            ("top-1", f"the original's for {self.top1:.1%} of tokens"),
            ("perplexity", f"{self.perplexity:.4g}, against {self.source_perplexity:.4g}, {over}"),
        ]


class Quantised(Record):
    """What `--quantize` made its codes from."""

    originals: dict[str, str]
    """For each weight, the checksum that it would have had."""
    calibration_tokens: int = 0
    cpu: str | None = None
    """Where calibration ran. Another kind of CPU may round some codes the other way."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    job: JobRecord
    functions: dict[str, StagedFunction]
    """The main function comes first."""
    context_length: int | None = optional()
    """For a language model, the most tokens that `forward`, `prefill` and `decode` take."""
    programs: dict[str, RelativePath]
    store: Literal["safetensors", "zarr"]
    weights: dict[str, Weight]
    packed: dict[str, Packing] = Field(default_factory=dict, exclude_if=lambda packed: not packed)
    """The weights that are stored as parts, which are among `weights`."""
    stacked: dict[str, Stacking] = Field(default_factory=dict, exclude_if=lambda own: not own)
    """The weights that are stored with their layers first, where the source has them otherwise."""
    quantised: Quantised | None = optional()
    left_out: dict[str, str] | None = optional()
    """For a Hugging Face model, the checksums of its tensors that only the source holds."""
    targets: tuple[str, ...]
    gpus: dict[str, str] = Field(default_factory=dict, exclude_if=lambda gpus: not gpus)
    """XLA's description of each target that isn't built in."""
    layout: Layout = Field(default=Layout(), exclude_if=lambda layout: layout.devices == 1)
    executables: tuple[Executable, ...]
    compiled_on_device: tuple[CompiledOnDevice, ...] = optional(())
    validation: Validation
    quality: Quality | None = optional()
    run: RunRecord | None = optional()
    effects: tuple[StagedEffect, ...] = ()
    """Each function's side effects, in the order that they are written."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What to look into before serving it. A bundle that is made from it doesn't inherit them."""
    files: dict[RelativePath, FileRecord]

    @model_validator(mode="after")
    def _complete(self) -> Manifest:
        for stage in all_stages(self.functions):
            known = all((a.count or 0) <= len(self.weights) for a in stage.arguments)
            known = known and all(name in self.weights for name in stage.weight_names)
            if stage.program not in self.programs or not known:
                raise ValueError(f"stage {stage.name} needs what the manifest doesn't list")
        for name, function in self.functions.items():
            if is_traced(function) and not function.sizes.keys() >= {"batch", "tokens", "slots"}:
                raise ValueError(f"it doesn't give the sizes of {name}")
            if not function.carried.keys() <= {*function.values, *function.state_inputs}:
                raise ValueError(f"the state of {name} isn't among its outputs")
            if function.size_of and function.size_of not in self.functions:
                raise ValueError(f"it doesn't list the function that {name} is a size of")
        for name, packing in self.packed.items():
            if any(part_name(name, path) not in self.weights for path in packing.paths):
                raise ValueError(f"it doesn't list every part of {name}")
        for name, groups in self.layout.placement.items():
            if name not in self.functions or len(groups) != len(self.functions[name].stages):
                raise ValueError(f"the layout doesn't place the stages of {name}")
        if unknown := [t for t in self.targets if not re.fullmatch(r"[\w:-]+", t)]:
            raise ValueError(f"{unknown[0]!r} isn't a target's name")
        return self

    @property
    def main(self) -> StagedFunction:
        return next(iter(self.functions.values()))

    def only(self, functions: Mapping[str, StagedFunction]) -> Manifest:
        """As if the bundle had just these of its functions."""
        placement = {n: groups for n, groups in self.layout.placement.items() if n in functions}
        layout = self.layout.replace(placement=placement)
        return self.replace(functions=dict(functions), layout=layout)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @property
    def part_owners(self) -> dict[str, str]:
        """For each stored part, the packed weight that it belongs to."""
        return {part_name(n, path): n for n, each in self.packed.items() for path in each.paths}

    @property
    def checksums(self) -> dict[str, str]:
        """Of each stored tensor, and of each weight as it was before `--quantize`."""
        stored = {name: weight.checksum for name, weight in self.weights.items()}
        return stored | (self.quantised.originals if self.quantised else {})

    @property
    def weights_digest(self) -> str:
        return digests.digest_of({name: w.checksum for name, w in self.weights.items()})

    def memory_on(self, target: str) -> list[Memory]:
        """The compiler's figures for each program."""
        stored = (e.memory for e in self.executables if e.target == target)
        return [*stored, *(e.memory for e in self.compiled_on_device if e.target == target)]

    def encode(self) -> bytes:
        """The file's bytes. Its first field is the digest of all the lines after that one."""
        text = json.dumps(self.model_dump(mode="json"), indent=1) + "\n"
        rest = text.removeprefix("{\n").encode()
        return b'{\n "digest": "%s",\n%s' % (digests.digest(rest).encode(), rest)
