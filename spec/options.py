"""The options of a conversion, declared once for the command line and the flows."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from hloflow.spec import credentials, dtypes
from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.layout import MOST_DEVICES
from hloflow.spec.series import NAME, NAME_RULE
from hloflow.spec.signature import Record
from hloflow.spec.sizes import GIB, parse_size

M = TypeVar("M", bound=BaseModel)
Size = Annotated[int, BeforeValidator(lambda v: parse_size(v) if isinstance(v, str) else v)]
Many = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]

_INPUT_SHAPE = re.compile(r"(.+)=(\d+(?:x\d+)*)")
_SIZE = re.compile(r"([^\W\d]\w*) *=(.*)", re.DOTALL)
_LABEL = re.compile(r"[\w./-]+=[^\x00-\x1f\x7f\ud800-\udfff]*")
_LONGEST_LABEL = 1024
_INTEGERS = pydantic.TypeAdapter(list[int])
_NEEDS = (
    ("second_checkpoint", "checkpoint"),
    *(("baseline", "eval_text"), ("baseline", "promote"), ("max_regression", "baseline")),
    *((name, "quantize") for name in ("group_size", "unquantized", "calibration_text")),
)

USUAL_MAX_KL = {"int8": 0.02, "fp8": 0.1, "int4": 0.3}
"""For each scheme, a few times the divergence of the smallest models, which lose the most."""

ZEROS, MIXED_SAVES, ODD_WEIGHTS, ROUNDING = CHECKS = (
    "zeros",
    "mixed-saves",
    "odd-weights",
    "rounding",
)
"""The checks of a source that an unusual one may fail, by the names that `--allow` takes."""

MOST_TOKENS = 1 << 24
"""In one batch."""
MOST_SIZES = 32
"""Combinations of sizes in one job. Each has its own programs to compile and check."""
_MOST_ROWS = 1 << 16
_MOST_ELEMENTS = 1 << 30
"""In one input. Tracing and validating both hold a whole one in memory."""

CHECKPOINTS = ("checkpoint", "second_checkpoint")
PATH_OPTIONS = (*CHECKPOINTS, "mapping", "inputs", "expected", "calibration_text")
"""Options that name a file or folder."""

PROGRAM_OPTIONS = (
    *("dtype", "stages", "batch", "seq_len", "forward_only", "no_chunks"),
    *("entry", "input_shape", "size", "min_lift_bytes", "dequantize"),
    *("quantize", "group_size", "unquantized", "calibration_text"),
)
"""Options that shape the programs."""

CLUSTER_OPTIONS = ("workers", "scheduler", "cluster_class", "cluster_arg")
"""Options that choose the cluster."""

DRIVER_PATH_OPTIONS = ("eval_text", "sign")
"""Options that name a file which no worker reads."""

RUN_OPTIONS = (
    *("overwrite", "memory_limit", "compile_timeout", *CLUSTER_OPTIONS, *DRIVER_PATH_OPTIONS),
    *("label", "step", "promote", "baseline", "max_regression", "keep", "settle"),
)
"""Options that say how a job runs, and don't change the model that it makes."""


def option(default: Any, metavar: str | None, description: str, **limits: Any) -> Any:
    extra: dict[str, Any] = {"metavar": metavar} if metavar else {}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def _each(counts: int | list[int]) -> list[int]:
    return counts if isinstance(counts, list) else [counts]


def _counts(given: object, most: int) -> list[int]:
    """A number, a list of them, or text like `1,8,64`: distinct, and in rising order."""
    listed = given.strip(" []").split(",") if isinstance(given, str) else given
    parts = listed if isinstance(listed, list | tuple) else [listed]
    if isinstance(given, str) and any(re.fullmatch(r"0\d+", str(part)) for part in parts[1:]):
        raise ValueError("commas part several sizes, so write each number without any")
    try:
        counts = sorted(set(_INTEGERS.validate_python(parts)))
    except pydantic.ValidationError:
        counts = []
    if not counts:
        raise ValueError("it should be a whole number, or several with commas, like 1,8,64")
    if not 1 <= counts[0] <= counts[-1] <= most:
        raise ValueError(f"it should be from 1 to {most}")
    return counts


class Options(Record):
    """How to convert. Each field is also a flag: `seq_len` is `--seq-len`."""

    model_config = ConfigDict(extra="forbid")

    target: Many = option(
        ["cpu"],
        "T",
        "What to compile for: cpu, cuda:h100, tpu:v5e (see `hloflow targets`) or none. Repeatable.",
        min_length=1,
    )
    store: Literal["safetensors", "zarr"] = option("safetensors", None, "The weights' format.")
    dtype: Literal["bf16", "f16", "f32"] | None = option(
        None, None, "Cast the weights to this type. By default they keep the source's."
    )
    dequantize: bool = option(
        False, None, "Store a quantised checkpoint's weights as plain ones, of --dtype."
    )
    quantize: Literal["int8", "fp8", "int4"] | None = option(
        None, None, "Store the matmul weights in this type. Activations keep theirs."
    )
    group_size: int | None = option(
        None,
        "N",
        "How many weights of a row share a scale. By default 32, or the whole row for fp8.",
        ge=2,
        le=_MOST_ELEMENTS,
    )
    unquantized: Many = option(
        [], "PATTERN", "Weights that --quantize leaves as they are, like 'lm_head'. Repeatable."
    )
    calibration_text: str | None = option(
        None, "FILE", "Text that shows --quantize which errors matter. By default, a built-in one."
    )
    matmul_precision: Literal["full", "fast"] = option(
        "full",
        None,
        "How a GPU or TPU multiplies f32: in full, or fast, with operands rounded to TF32 or bf16.",
    )
    stages: int | None = option(
        None, "N", "Cut into N stages, balanced by weight bytes. By default, one a layer.", ge=1
    )
    tensor_parallel: int | None = option(
        None, "N", "Split each stage's matmul weights over N devices.", ge=1, le=MOST_DEVICES
    )
    devices: int | Literal["auto"] | None = option(
        None, "N|auto", "Spread the stages over N devices in all, or over the fewest that fit."
    )
    batch: int | list[int] = option(
        1, "N,...", "The batch size that a checkpoint is exported for, or several, like 1,8,64."
    )
    seq_len: int | list[int] | None = option(
        None,
        "N,...",
        "The most tokens that a checkpoint takes. By default, 2048 for a model that generates, or "
        "its own context if that is less, and 128 for any other. Several lengths give a size each.",
    )
    forward_only: bool = option(
        False, None, "Leave out a language model's prefill and decode, which `generate` needs."
    )
    no_chunks: bool = option(
        False,
        None,
        "Compile a language model only for the whole --seq-len.",
    )
    checkpoint: str | None = option(
        None,
        "PATH",
        "Weights for a module's arguments (safetensors, npz, HDF5 or Orbax), or new ones for a "
        "bundle. Give it twice if a module's weights are in two places.",
    )
    second_checkpoint: str | None = option(None, "PATH", "More weights for a module's arguments.")
    trust_remote_code: bool = option(
        False, None, "Run the Python code that comes with a Hugging Face checkpoint."
    )
    mapping: str | None = option(
        None, "FILE", "A JSON file that says which weight of --checkpoint each argument takes."
    )
    leave_out: Many = option(
        [],
        "PATTERN",
        "Tensors, files or settings of the source that the bundle may do without, like "
        "'v_head.*'. Repeatable.",
    )
    allow: Many = option(
        [], "CHECK", f"Accept a source that fails this check: {', '.join(CHECKS)}. Repeatable."
    )
    entry: str | None = option(
        None, "NAME,...", "The functions to convert, of a source that has several. By default, all."
    )
    size: Many = option(
        [], "NAME=A,B", "The sizes to compile for along a symbolic dimension. Repeat for several."
    )
    input_shape: Many = option(
        [], "NAME=2x128", "Fix an input's dynamic dimensions. Repeat for several."
    )
    min_lift_bytes: Size = option(
        64, "SIZE", "Constants of at least this size become weights.", ge=0
    )
    shard_size: Size = option(
        GIB,
        "SIZE",
        "The most that one shard holds, unless one tensor is larger. At the default, a layer's "
        "experts count as one tensor for each projection.",
        ge=1,
    )
    inputs: str | None = option(
        None, "FILE", "Inputs to validate with, beside the generated ones (.safetensors or .npz)."
    )
    expected: str | None = option(None, "FILE", "The outputs that --inputs must give.")
    publish_inputs: bool = option(
        False,
        None,
        "Store --inputs or a model's example inputs, and the source's values, in the bundle.",
    )
    thorough: bool = option(
        False, None, "Give every layer the checks that the first of each kind gets. It is slower."
    )
    whole_length: bool = option(
        False, None, "Also validate one text that fills the context. Its time grows as the square."
    )
    seed: int = option(0, "N", "Seed of the generated validation inputs.", ge=0)
    rtol: float | None = option(
        None, "X", "Replace the tolerance rule with this relative one.", ge=0, allow_inf_nan=False
    )
    atol: float | None = option(
        None, "X", "Replace the tolerance rule with this absolute one.", ge=0, allow_inf_nan=False
    )
    no_validate: bool = option(False, None, "Publish without validating. The manifest says so.")
    require_device: bool = option(
        False, None, "Publish only if every target was validated on a real device of its own."
    )
    hash_sources: bool = option(
        False, None, "Record the SHA-256 of large source files too, which reads them twice."
    )
    label: Many = option(
        [], "KEY=VALUE", "A label for the bundle, which `hloflow list` shows. Repeatable."
    )
    step: int | None = option(
        None,
        "N",
        "The training step. By default, that of trainer_state.json or of a name like "
        "checkpoint-900.",
        ge=0,
        lt=10**15,
    )
    eval_text: str | None = option(
        None,
        "FILE",
        "Measure quality on this: plain text, or JSON lines that have text or messages.",
    )
    max_kl: float | None = option(
        None,
        "X",
        "Publish only if the mean KL divergence from the original is at most this. By default "
        + ", ".join(f"{limit} for {scheme}" for scheme, limit in USUAL_MAX_KL.items())
        + ".",
        ge=0,
        allow_inf_nan=False,
    )
    promote: Many = option(
        [], "NAME", "Point this name, beside DEST, at the bundle once it has passed. Repeatable."
    )
    baseline: str | None = option(
        None, "NAME|BUNDLE", "Promote only if the perplexity is not much worse than this bundle's."
    )
    max_regression: float = option(
        0.05,
        "SHARE",
        "By how much the perplexity may exceed the baseline's: 0.05 is 5%.",
        ge=0,
        allow_inf_nan=False,
    )
    keep: int | None = option(
        None, "N", "Then prune DEST's series to its last N bundles, and those with names.", ge=1
    )
    sign: str | None = option(
        None, "KEY", "Sign the bundle with this private key's file (elliptic curve, PEM)."
    )
    settle: float = option(
        0, "SECONDS", "Wait until no file of the source has changed for this long.", ge=0, le=86400
    )
    overwrite: bool = option(False, None, "Replace the bundle at DEST once the new one is good.")
    workers: int | None = option(
        None, "N", "Workers of the local cluster. By default, sized to the machine.", ge=1, le=1024
    )
    memory_limit: Size | None = option(
        None, "SIZE", "Memory for each worker, like 4GiB. By default, its share of RAM.", ge=1
    )
    scheduler: str | None = option(
        None, "ADDRESS", "Run on this Dask scheduler and not on a local cluster."
    )
    cluster_class: str | None = option(
        None, "CLASS", "Start a Dask cluster for the run, like dask_jobqueue.SLURMCluster."
    )
    cluster_arg: Many = option(
        [], "NAME=VALUE", "An argument of --cluster-class: JSON, or else text. Repeat for several."
    )
    compile_timeout: float = option(1800, "SECONDS", "The longest one compile may take.", gt=0)

    @model_validator(mode="before")
    @classmethod
    def _two_checkpoints(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("checkpoint"), list | tuple):
            return values
        given = list(dict.fromkeys(values["checkpoint"]))
        if len(given) > len(CHECKPOINTS):
            raise InputError(
                f"--checkpoint is given {len(given)} times, and may be given twice",
                "Put the weights that the first one lacks into one file.",
            )
        return {**values, "checkpoint": None, **dict(zip(CHECKPOINTS, given, strict=False))}

    @field_validator("target")
    @classmethod
    def _distinct_targets(cls, targets: list[str]) -> list[str]:
        return list(dict.fromkeys(target.strip() for target in targets))

    @field_validator("allow")
    @classmethod
    def _known_checks(cls, checks: list[str]) -> list[str]:
        if not set(checks) <= set(CHECKS):
            raise ValueError(f"the checks are {', '.join(CHECKS)}")
        return sorted(set(checks))

    @field_validator("label")
    @classmethod
    def _well_formed_labels(cls, labels: list[str]) -> list[str]:
        for label in labels:
            if not _LABEL.fullmatch(label):
                raise ValueError("write KEY=VALUE, with letters, digits and ._-/ in KEY")
            if len(label) > _LONGEST_LABEL:
                raise ValueError(f"a label may have at most {_LONGEST_LABEL} characters")
        return labels

    @field_validator("promote")
    @classmethod
    def _well_formed_names(cls, names: list[str]) -> list[str]:
        if not all(map(NAME.fullmatch, names)):
            raise ValueError(NAME_RULE)
        return list(dict.fromkeys(names))

    @field_validator("max_regression", mode="before")
    @classmethod
    def _percent(cls, share: object) -> object:
        given = re.fullmatch(r"(\d+\.?\d*) ?%", share) if isinstance(share, str) else None
        return float(given[1]) / 100 if given else share

    @field_validator("devices", mode="before")
    @classmethod
    def _count_or_auto(cls, devices: object) -> object:
        counted = str(devices).isdecimal() and 1 <= int(str(devices)) <= MOST_DEVICES
        if devices not in (None, "auto") and not counted:
            raise ValueError(f"it should be auto, or a count from 1 to {MOST_DEVICES}")
        return devices

    @field_validator("input_shape")
    @classmethod
    def _well_formed_shapes(cls, shapes: list[str]) -> list[str]:
        for shape in shapes:
            if not _INPUT_SHAPE.fullmatch(shape):
                raise ValueError(f"{shape!r} isn't a shape; write it like input_ids=2x128")
            if math.prod(map(int, shape.rpartition("=")[2].split("x"))) > _MOST_ELEMENTS:
                raise ValueError(f"an input may have at most {_MOST_ELEMENTS} elements")
        return shapes

    @field_validator("batch", "seq_len", mode="before")
    @classmethod
    def _one_or_more(cls, given: object, fields: pydantic.ValidationInfo) -> object:
        if given is None:
            return None
        counts = _counts(given, _MOST_ROWS if fields.field_name == "batch" else MOST_TOKENS)
        if counts[-1] * _each(fields.data.get("batch", 1))[-1] > MOST_TOKENS:
            raise ValueError(f"--batch times --seq-len should be at most {MOST_TOKENS}")
        return counts if counts[1:] else counts[0]

    @field_validator("size")
    @classmethod
    def _well_formed_sizes(cls, sizes: list[str]) -> list[str]:
        found: dict[str, str] = {}
        for size in sizes:
            if not (named := _SIZE.fullmatch(size.strip())):
                raise ValueError("write a dimension's name and its sizes, like b=1,8")
            counts = ",".join(map(str, _counts(named[2], MOST_TOKENS)))
            if found.setdefault(named[1], counts) != counts:
                raise ValueError(f"give all the sizes of {named[1]} at once, like {named[1]}=1,8")
        return [f"{name}={counts}" for name, counts in sorted(found.items())]

    @property
    def rows(self) -> int:
        """The largest `batch`."""
        return _each(self.batch)[-1]

    @property
    def length(self) -> int | None:
        """The largest `seq_len`."""
        return _each(self.seq_len)[-1] if self.seq_len else None

    @property
    def sizes(self) -> dict[str, list[int]]:
        """`size`, parsed."""
        pairs = (size.split("=") for size in self.size)
        return {name: list(map(int, counts.split(","))) for name, counts in pairs}

    def each_size(self) -> list[Options]:
        """With one `batch` and one `seq_len` each, the largest first."""
        lengths = _each(self.seq_len)[::-1] if self.seq_len else [None]
        pairs = itertools.product(_each(self.batch)[::-1], lengths)
        return [self.replace(batch=batch, seq_len=length) for batch, length in pairs]

    @property
    def local_cluster(self) -> bool:
        """Whether the workers are ones that we start on this machine."""
        return not (self.scheduler or self.cluster_class)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """`input_shape`, parsed."""
        pairs = (shape.rsplit("=", 1) for shape in self.input_shape)
        return {name: tuple(map(int, sizes.split("x"))) for name, sizes in pairs}

    @property
    def labels(self) -> dict[str, str]:
        """`label`, parsed. Of two with one key, the later wins."""
        return dict(label.split("=", 1) for label in self.label)

    def require_consistent(self) -> None:
        """Refuse options that make sense only with another, or without it."""
        for name, needed in _NEEDS:
            given = getattr(self, name) != Options.model_fields[name].default
            if given and not getattr(self, needed):
                fix = "Give both, or neither."
                raise InputError(f"{flag_of(name)} needs {flag_of(needed)}", fix)
        lists = *self.sizes.values(), _each(self.batch), _each(self.seq_len or 1)
        if (count := math.prod(map(len, lists))) > MOST_SIZES:
            raise InputError(
                f"the job has {count} combinations of sizes, and may have {MOST_SIZES}",
                "Give fewer. Sizes that grow fourfold are usually close enough together.",
            )
        if self.input_shape and (self.size or count > 1):
            raise InputError(
                "--input-shape gives one size, so it can't go with --size or with a list of sizes",
                "Leave one of them out.",
            )
        if self.promote and self.no_validate:
            raise InputError(
                "--promote can't go with --no-validate: a name points only to a bundle that passed"
            )
        if secret := next(filter(credentials.in_argument, self.label), None):
            raise InputError(
                f"--label {secret.partition('=')[0]} looks like a secret, and labels are published",
                "Take it out, or give it another key.",
            )

    @property
    def compares(self) -> bool:
        """Whether the bundle's predictions are to be compared with the original model's."""
        changed = self.eval_text and (self.dtype or self.quantize)
        return bool(self.max_kl is not None or changed or (self.quantize and not self.no_validate))

    @property
    def kl_limit(self) -> float | None:
        return USUAL_MAX_KL.get(self.quantize or "") if self.max_kl is None else self.max_kl

    @property
    def weight_dtype(self) -> str | None:
        """`dtype` as NumPy spells it."""
        return dtypes.BY_MLIR[self.dtype].name if self.dtype else None

    def shard_holds(self, stack_bytes: int) -> bool:
        """Whether a stack of weights stays in one shard, where it can be mapped and not copied."""
        return stack_bytes <= self.shard_size or self.shard_size == GIB


def parse(model: type[M], values: Mapping[str, Any]) -> M:
    """Options from users' values, or an error that names the first one at fault."""
    try:
        return model(**values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        raise InputError(f"there is no option {name}", did_you_mean(name, model.model_fields))
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise InputError(f"{flag_of(name)} can't be {problem['input']}: {cause}")


def is_named(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names a tensor or file: as a glob, or as a module that holds it."""
    return any(
        name == pattern
        or name.startswith((f"{pattern}.", f"{pattern}/"))
        or fnmatchcase(name, pattern)
        for pattern in patterns
    )


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
