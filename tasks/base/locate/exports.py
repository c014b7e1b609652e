"""A folder of exports, and the description that may lie beside any export or factory."""

from __future__ import annotations

import posixpath
import re
from typing import Any

import pydantic
from pydantic import ConfigDict, Field

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.generation import SOURCE_FILES
from hloflow.spec.job_file import read_toml
from hloflow.spec.options import MOST_TOKENS
from hloflow.spec.signature import Record
from hloflow.spec.text_files import MOST_TYPED_BYTES
from hloflow.storage import hub
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo

DESCRIPTION = "hloflow.toml"

_EXPORT = re.compile(
    r"(\w.*?)\.(mlir|mlirbc|(mlir\.)?bc|stablehlo|jaxexport|exported)(\.gz)?", re.I
)
_FIRST = ("main", "forward", "serving_default", "prefill")


class _Table(Record):
    model_config = ConfigDict(extra="forbid", strict=True)


class DecodeTable(_Table):
    function: str | None = None
    """By default, the one that has the role's name."""
    tokens: str
    positions: str | None = None
    mask: str | None = None
    logits: str | None = None


class PrefillTable(DecodeTable):
    length: str | None = None


class Description(_Table):
    """What an export's author says of it. `docs/several-functions.md` has each key."""

    tokenizer: str | None = None
    stop: list[int] = Field(default_factory=list)
    context: int | str | None = None
    prefill: PrefillTable | None = None
    decode: DecodeTable | None = None
    state: dict[str, str] = Field(default_factory=dict)


def main_first(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: (*_FIRST, name).index(name))


def export_files(folder: str) -> dict[str, str]:
    """By its function's name, each module that lies in a folder."""
    found: dict[str, str] = {}
    for file in sorted(files.top_level(folder)):
        if named := _EXPORT.fullmatch(file):
            if named[1] in found:
                raise InputError(
                    f"{folder} has two files for the function {named[1]}: "
                    f"{posixpath.basename(found[named[1]])} and {file}",
                    "Keep one of them there, or name the file itself as the source.",
                )
            found[named[1]] = files.join(folder, file)
    return {name: found[name] for name in main_first(list(found))}


def description_of(source: str) -> FileInfo | None:
    """It lies in a folder. Beside a file `model.mlir`, it is `model.hloflow.toml`."""
    if not files.stat(source):
        return files.stat(files.join(source, DESCRIPTION))
    folder, name = posixpath.split(source)
    stem = named[1] if (named := _EXPORT.fullmatch(name)) else name.rpartition(".")[0] or name
    return files.stat(files.join(folder, f"{stem}.{DESCRIPTION}"))


def read_description(url: str) -> Description:
    data = files.read_limited(url, MOST_TYPED_BYTES, "a description")
    fields = read_toml(data, url, 'A description is TOML, with lines like tokens = "ids".')
    if isinstance(state := fields.get("state"), dict):
        fields["state"] = dict(_flat(state))
    try:
        found = Description.model_validate(fields)
    except pydantic.ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] == "missing")
        key = ".".join(map(str, problem["loc"][: 2 - (problem["loc"][0] == "context")]))
        if problem["type"] == "extra_forbidden":
            known = [*Description.model_fields, *PrefillTable.model_fields]
            last, table = str(problem["loc"][-1]), problem["loc"][:-1]
            misplaced = table and last in Description.model_fields
            fix = (
                "Put it above the first table."
                if misplaced
                else did_you_mean(last, {*known} - {last})
            )
            raise InputError(f"{url}: there is no key {key}", fix) from None
        cause = (
            "is missing" if problem["type"] == "missing" else f"can't be {problem['input']!r:.60}"
        )
        raise InputError(
            f"{url}: {key} {cause}", "docs/several-functions.md lists the keys."
        ) from None
    roles = found.prefill, found.decode, found.context
    if any(each is not None for each in roles) and any(each is None for each in roles):
        raise InputError(
            f"{url} must have [prefill], [decode] and context, or none of them",
            "context is the most tokens that the state holds, as a number or a dimension's name.",
        )
    if isinstance(found.context, int) and not 2 <= found.context <= MOST_TOKENS:
        raise InputError(f"{url}: context can't be {found.context}", f"Give 2 to {MOST_TOKENS}.")
    return found


def _flat(table: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """TOML reads a key with dots, such as `cache.k`, as tables inside tables."""
    nested = ((prefix + key, value) for key, value in table.items())
    return [p for k, v in nested for p in (_flat(v, f"{k}.") if isinstance(v, dict) else [(k, v)])]


def tokenizer_place(url: str, named: str) -> str:
    """The folder, as the description at `url` names it, or a model's name on the hub."""
    folder = posixpath.dirname(url)
    beside = files.absolute(
        named if files.is_remote(named) or named[:1] in "/~" else files.join(folder, named)
    )
    if files.stat(beside):
        if posixpath.basename(beside) in SOURCE_FILES:
            return posixpath.dirname(beside)
    elif any(files.stat(files.join(beside, name)) for name in SOURCE_FILES):
        return beside
    elif hub.is_name(named) and not files.list_files(files.join(folder, named.partition("/")[0])):
        return named
    raise InputError(
        f"{url} names the tokenizer {named}, and {beside} is no folder that holds one",
        "Name the folder that tokenizer.save_pretrained wrote, or a model on the hub.",
    )


def described_files(source: str) -> list[FileInfo]:
    """A source's description, and the files of the tokenizer that it names."""
    if not (own := description_of(source)):
        return []
    named = read_description(own.url).tokenizer
    if not named or ((folder := tokenizer_place(own.url, named)) == named and hub.is_name(named)):
        return [own]
    found = (files.stat(files.join(folder, name)) for name in (*SOURCE_FILES, "config.json"))
    return [own, *filter(None, found)]
