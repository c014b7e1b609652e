"""What an export is asked for, and what it did."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from hloflow.spec.errors import InputError
from hloflow.spec.options import flag_of, option, parse
from hloflow.spec.signature import Record

_STABLEHLO_ONLY = ("optimize", "expand_composites", "weights", "stablehlo_version")


class ExportOptions(BaseModel):
    """How to export. Each field is also a flag, and a key of a job file's `[[job.export]]`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    to: Literal["savedmodel", "orbax", "coreml", "stablehlo"] = Field(description="The format.")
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
    no_validate: bool = option(False, None, "Publish without running the export.")
    overwrite: bool = option(False, None, "Replace the export at DEST once the new one is good.")


def parse_export_options(values: Mapping[str, Any]) -> ExportOptions:
    """Options from users' values, or an error that names the one at fault."""
    if "to" not in values:
        raise InputError("--to is missing", "Choose savedmodel, orbax, coreml or stablehlo.")
    options = parse(ExportOptions, values)
    stray = [name for name in _STABLEHLO_ONLY if getattr(options, name)]
    if stray and options.to != "stablehlo":
        raise InputError(f"{flag_of(stray[0])} is only for stablehlo", "Leave it out.")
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
