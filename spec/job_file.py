"""A job file's text, checked whole, so that a mistake stops a batch before anything runs."""

from __future__ import annotations

import os
import re
import string
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from hloflow.spec import credentials
from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.export import ExportOptions, parse_export_options
from hloflow.spec.options import CLUSTER_OPTIONS, DRIVER_PATH_OPTIONS, PATH_OPTIONS, Options, parse
from hloflow.spec.text_files import decode_text, one_value_each

PLACEHOLDERS = ("name", "stem", "parent")
FILE_KEYS = (*PATH_OPTIONS, *DRIVER_PATH_OPTIONS)
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")

_TABLES = ("defaults", "job", "schedule")
_PLACES = ("source", "dest")
_EXPORT = "export"
_LABELS = ("label", "labels")
_NAMED_VALUES = ("input_shape", "size", "cluster_arg")
_SCHEDULE_KEYS = ("cron", "timezone", "validate", "no_executables", "key")
_FLAG = re.compile(r"(?:^|(?<=needs )|(?<=with ))--([\w-]+)")
_ESCAPE_IN_PATH = re.compile(r"[\x00-\x1f]")
_FORWARD_SLASHES = "Write / between a path's parts, and not \\."
_MISTAKES = (
    (r"^%\w+%", "a variable in Windows' form", "Write it like $HOME."),
    (r"^[A-Za-z]:[/\\]", "a Windows drive", "Write the path as this machine sees it."),
    (r"\\", "a backslash", _FORWARD_SLASHES),
    (r"^\w+:/(?!/)", "one slash after its scheme", "Write two, as in s3://bucket."),
    (r"^\s|\s$", "a space at its start or end", "Take it out."),
    (r"""^["'“\u2018].*["'”\u2019]$""", "a second pair of quotes", "Take it out."),
    (r"(?<!\$)\$\(|`.*`", "a shell command", "Put its result in a variable, and write $NAME."),
    (r"(?<!\$)\$\{(?!\w+\})", "a shell expression", "Write a variable as $NAME or ${NAME}."),
    (r"\{[^{}]*(,|\.\.)[^{}]*\}", "a shell's list in braces", "Use * or [...], or a job for each."),
)
"""No shell reads a job file's paths, and a pattern that can't match would wait for ever."""
_SYNTAX_ADVICE = (
    ("\\", _FORWARD_SLASHES),
    ("\xa0", "That line has a non-breaking space: type a plain one."),
    ("```", "Remove the Markdown fence around the file's text."),
    ("“", 'Use straight quotes (") and not typographic ones.'),
)
_WHAT_IT_IS = 'A job file is TOML: [[job]] on a line, then lines like source = "path".'


@dataclass(frozen=True)
class ExportTable:
    """One `[[job.export]]`: another format to write the job's bundle in."""

    dest: str
    options: ExportOptions


@dataclass(frozen=True)
class JobTable:
    """One `[[job]]` with the defaults filled in. Its paths may be relative, or patterns."""

    where: str
    source: str
    dest: str
    options: Options
    exports: tuple[ExportTable, ...] = ()


@dataclass(frozen=True)
class Schedule:
    where: str
    cron: str
    timezone: str = "UTC"
    validate: str | None = None
    """Bundles to validate again at these times. Otherwise the jobs are run."""
    no_executables: bool = False
    key: str | Literal[False] | None = None
    """The public key that must have signed them, or False for none. By default, the jobs' own."""


@dataclass(frozen=True)
class JobFile:
    jobs: tuple[JobTable, ...]
    schedules: tuple[Schedule, ...]
    cluster: Options
    """The options of the one cluster that all the jobs share."""


def parse_job_file(data: bytes, name: str, overrides: Mapping[str, Any] | None = None) -> JobFile:
    """`name` is the file's, for errors. `overrides` are options that win over the file's."""
    document = read_toml(data, name, _WHAT_IT_IS)
    if stray := [key for key in document if key in (*_PLACES, *Options.model_fields)]:
        raise InputError(
            f"{name}: {stray[0]} is outside any table", "Put it under [[job]] or [defaults]."
        )
    if _EXPORT in document:
        raise InputError(f"{name}: an export belongs to a job", "Start it with [[job.export]].")
    _refuse_unknown(document, _TABLES, name)
    defaults = document.get("defaults", {})
    if not isinstance(defaults, dict):
        raise InputError(f"{name}: defaults must be one table", "Start it with [defaults].")
    _options(defaults := _labelled(defaults, f"{name}, [defaults]"), f"{name}, [defaults]")
    jobs = tuple(
        _job(_merged(defaults, _labelled(table, where), overrides or {}), where)
        for where, table in _tables(document, "job", name)
    )
    if not jobs:
        raise InputError(f"{name} has no jobs", "Add a [[job]] table with a source and a dest.")
    schedules = tuple(_schedule(t, where) for where, t in _tables(document, "schedule", name))
    return JobFile(jobs, schedules, _shared_cluster(jobs))


def _labelled(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Labels may be a table, `labels = { team = "search" }`, or a list as `--label` takes them."""
    labels: list[object] = []
    for given in (table[key] for key in _LABELS if key in table):
        if not isinstance(given, dict):
            labels += given if isinstance(given, list) else [given]
            continue
        for key, value in given.items():
            if not isinstance(value, str | int):  # 1.10 would read as 1.1.
                raise InputError(f"{where}: the label {key} isn't text", "Put it in quotes.")
            labels.append(f"{key}={str(value).lower() if isinstance(value, bool) else value}")
    rest = {key: value for key, value in table.items() if key not in _LABELS}
    for key, given in (("label", labels), *((key, rest.get(key)) for key in _NAMED_VALUES)):
        if isinstance(given, list):
            one_value_each(f"{where}: {key}", (str(each).partition("=")[::2] for each in given))
    return rest | ({"label": labels} if labels else {})


def _merged(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Later keys win, but labels add up."""
    labels = [label for table in tables for label in table.get("label", ())]
    merged = {key: value for table in tables for key, value in table.items()}
    return merged | ({"label": labels} if labels else {})


def read_toml(data: bytes, name: str, usual_advice: str) -> dict[str, Any]:
    text = decode_text(data, name)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        faulty = text.split("\n")[int(at[1]) - 1 if at else -1]
        advice = next((fix for sign, fix in _SYNTAX_ADVICE if sign in faulty), usual_advice)
        raise InputError(f"{name} isn't valid TOML: {error}", advice) from None


def _tables(document: Mapping[str, Any], key: str, name: str) -> list[tuple[str, dict[str, Any]]]:
    found = document.get(key, [])
    tables = found if isinstance(found, list) else [found]
    if not all(isinstance(table, dict) for table in tables):
        title = f"job.{key}" if key == _EXPORT else key
        raise InputError(f"{name}: {key} must be a table", f"Start each one with [[{title}]].")
    return [(f"{name}, {key} {number}", table) for number, table in enumerate(tables, 1)]


def _refuse_unknown(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key in _SCHEDULE_KEYS[:2] and key not in known:
            raise InputError(f"{where}: {key} doesn't belong here", "Put it under [[schedule]].")
        if key not in known:
            nearest = did_you_mean(key.lower().strip("-"), known, cutoff=0)
            raise InputError(f"{where}: there is no key {key}", nearest)


def _text(table: Mapping[str, Any], key: str, where: str) -> str:
    value = table.get(key)
    if not isinstance(value, str) or not value.strip():
        cause = f"{key} can't be {value!r}" if key in table else f"{key} is missing"
        raise InputError(f"{where}: {cause}", f'Write it like {key} = "...".')
    if _ESCAPE_IN_PATH.search(value):
        raise InputError(f"{where}: {key} has a control character", _FORWARD_SLASHES)
    if credentials.in_url(value):
        raise InputError(
            f"{where}: {key} holds credentials", "Take them out, and set them in the environment."
        )
    return value


def _options(table: Mapping[str, Any], where: str) -> Options:
    _refuse_unknown(table, (*_PLACES, _EXPORT, *Options.model_fields), where)
    paths = ("dest", "baseline", *FILE_KEYS)
    table = {**table, **{key: _path(table, key, where) for key in paths if key in table}}
    values = {key: value for key, value in table.items() if key not in (*_PLACES, _EXPORT)}
    for key, value in values.items():
        # pydantic would take `true` for the number 1.
        if isinstance(value, bool) and Options.model_fields[key].annotation is not bool:
            raise InputError(f"{where}: {key} can't be {str(value).lower()}: it isn't a switch")
    with _about_a_key(where):
        return parse(Options, values)


@contextmanager
def _about_a_key(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        as_key = _FLAG.sub(lambda flag: flag[1].replace("-", "_"), str(error))
        raise InputError(f"{where}: {as_key}") from None


def _location(table: Mapping[str, Any], key: str, where: str) -> str:
    """A path with its `$VARIABLE`s filled in."""
    written, what = _text(table, key, where), f"{where}: {key}"
    for pattern, mistake, fix in _MISTAKES:
        if re.search(pattern, written):
            raise InputError(f"{what} has {mistake}: {written}", fix)
    template = string.Template(written)
    for name in template.get_identifiers():
        if credentials.is_secret_name(name):
            raise InputError(
                f"{what} uses ${name}, which is named like a secret",
                "Paths are logged and recorded, so take it out, or rename a harmless variable.",
            )
        if not os.environ.get(name):
            raise InputError(
                f"{what} uses ${name}, which isn't set", "Export it, or write $$ for a plain $."
            )
    path = template.safe_substitute(os.environ)
    if path.startswith("~") and os.path.expanduser(path) == path:
        raise InputError(
            f"{what} starts with {path.partition('/')[0]}, and there is no such user",
            "Write ~/ for your own home folder, or ./~ for a name that starts with ~.",
        )
    return path


def _path(table: Mapping[str, Any], key: str, where: str) -> str:
    """A location that may have placeholders."""
    path = _location(table, key, where)
    for word in PLACEHOLDER.findall(path):
        if word not in PLACEHOLDERS:
            nearest = did_you_mean(f"{{{word}}}", (f"{{{p}}}" for p in PLACEHOLDERS), 0)
            raise InputError(f"{where}: {key} has the unknown placeholder {{{word}}}", nearest)
    return path


def _export(table: Mapping[str, Any], where: str, job: Options) -> ExportTable:
    _refuse_unknown(table, ("dest", *ExportOptions.model_fields), where)
    values = {key: value for key, value in table.items() if key != "dest"}
    with _about_a_key(where):
        inherited = {"overwrite": job.overwrite}
        if values.get("to") == "huggingface":
            inherited["trust_remote_code"] = job.trust_remote_code
        options = parse_export_options({**inherited, **values})
    return ExportTable(_path(table, "dest", where), options)


def _job(table: Mapping[str, Any], where: str) -> JobTable:
    options = _options(table, where)
    with _about_a_key(where):
        options.require_consistent()
    exports = tuple(_export(t, place, options) for place, t in _tables(table, _EXPORT, where))
    source, dest = _location(table, "source", where), _path(table, "dest", where)
    return JobTable(where, source, dest, options, exports)


def _schedule(table: Mapping[str, Any], where: str) -> Schedule:
    _refuse_unknown(table, _SCHEDULE_KEYS, where)
    cron = " ".join(_text(table, "cron", where).split())
    timezone = _text({"timezone": Schedule.timezone, **table}, "timezone", where)
    bundles = _location(table, "validate", where) if "validate" in table else None
    if not isinstance(switch := table.get("no_executables", False), bool):
        raise InputError(f"{where}: no_executables can't be {switch!r}", "Write true or false.")
    key = table.get("key")
    if key is not None and key is not False:
        key = _location(table, "key", where)
    if (switch or key is not None) and not bundles:
        raise InputError(
            f"{where}: {'no_executables' if switch else 'key'} is for a schedule that validates",
            'Add validate = "bundles/*", or take it out.',
        )
    return Schedule(where, cron, timezone, bundles, switch, key)


def _shared_cluster(jobs: tuple[JobTable, ...]) -> Options:
    chosen: dict[str, Any] = {}
    for job in jobs:
        for key in job.options.model_fields_set.intersection(CLUSTER_OPTIONS):
            if chosen.setdefault(key, getattr(job.options, key)) != getattr(job.options, key):
                raise InputError(
                    f"{job.where}: {key} differs from an earlier job's",
                    "All the jobs share one cluster: set it once, under [defaults].",
                )
    limits = [job.options.memory_limit or 0 for job in jobs]
    return Options(**chosen, memory_limit=max(limits) if all(limits) else None)
