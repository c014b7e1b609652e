"""What an export is asked for, and what it did."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from hloflow.spec.errors import InputError
from hloflow.spec.options import Many, flag_of, option, parse
from hloflow.spec.signature import Record

ONLY_FOR = {
    "stablehlo": ("optimize", "expand_composites", "weights", "stablehlo_version"),
    "huggingface": ("dequantize", "leave_out", "source", "trust_remote_code"),
}
"""The options that one format alone takes."""


class ExportOptions(BaseModel):
    """How to export. Each field is also a flag, and a key of a job file's `[[job.export]]`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    to: Literal["huggingface", "savedmodel", "orbax", "coreml", "stablehlo"] = Field(
        description="The format."
    )
    function: str | None = option(None, "NAME", "The function to export. By default, the main one.")
    optimize: bool = option(False, None, "stablehlo: run XLA's hardware-independent optimisations.")
    expand_composites: bool = option(
        False, None, "stablehlo: replace each composite by its decomposition."
    )
    weights: Literal["inline", "arguments"] | None = option(
        None, None, "stablehlo: where the weights go. By default inline, if at most 512 MiB."
    )
    stablehlo_version: str | None = option(
        None, "X.Y.Z", "stablehlo: the oldest version that must read it. By default, 12 weeks old."
    )
    dequantize: bool = option(False, None, "huggingface: write packed weights as plain ones.")
    leave_out: Many = option(
        [], "PATTERN", "huggingface: a part that only the source holds, and the export may lack."
    )
    source: str | None = option(
        None, "PATH", "huggingface: where the bundle's source is now, if it has moved."
    )
    trust_remote_code: bool = option(
        False, None, "huggingface: run the Python code that came with the checkpoint."
    )
    no_validate: bool = option(False, None, "Publish without running the export.")
    overwrite: bool = option(False, None, "Replace the export at DEST once the new one is good.")


def parse_export_options(values: Mapping[str, Any]) -> ExportOptions:
    """Options from users' values, or an error that names the one at fault."""
    if "to" not in values:
        raise InputError(
            "--to is missing", "Choose huggingface, savedmodel, orbax, coreml or stablehlo."
        )
    options = parse(ExportOptions, values)
    for kind, names in ONLY_FOR.items():
        if options.to != kind and (stray := [name for name in names if getattr(options, name)]):
            raise InputError(f"{flag_of(stray[0])} is only for {kind}", "Leave it out.")
    if options.function and options.to == "huggingface":
        raise InputError("a Hugging Face folder is the whole model", "Leave out --function.")
    version = options.stablehlo_version
    if version is not None and not re.fullmatch(r"([0-9]{1,4}\.){2}[0-9]{1,4}", version):
        raise InputError(f"--stablehlo-version can't be {version}", "Write it like 1.9.0.")
    return options


class ExportSummary(Record):
    """What `export` returns."""

    dest: str
    format: str
    function: str
    up_to_date: bool = False
    """DEST already held this very export, so nothing was done."""
    bytes: int = 0
    validation: Literal["passed", "skipped"] = "skipped"
    checked: str = ""
    """Just what was checked, in words."""
    worst_share: float | None = None
    """The largest error, as a share of its bound."""
    ops_before: int | None = None
    ops_after: int | None = None
    """Set by `--optimize`."""
    notes: tuple[str, ...] = ()
