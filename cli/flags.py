"""Command-line flags, made from the one declaration of the options."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.core import TyperCommand, TyperOption

from hloflow.cli.output import Output
from hloflow.spec.options import CHECKPOINTS, Options, flag_of, parse
from hloflow.spec.sizes import format_size
from hloflow.spec.text_files import one_value_each

CommandFunction = Callable[..., Output | None]


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


def flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


BundlePath = Annotated[str, argument("BUNDLE", "A bundle's folder or URL.")]
AnyPath = Annotated[str, argument("PATH", "A bundle or a source.")]
FunctionName = Annotated[str | None, flag("NAME", "By default, the main function.")]

WEIGHT_OPTIONS = ("checkpoint", "mapping", "leave_out")
READING_OPTIONS = (*WEIGHT_OPTIONS, "entry", "input_shape", "size", "batch", "seq_len")

_EVERYWHERE = {
    "json": typer.Option("--json", help="Print one JSON object, on failure too."),
    "verbose": typer.Option("-v", "--verbose", help="Show Prefect's, Dask's and XLA's logs."),
}
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class OneValueEach(TyperCommand):
    """Refuses two values for one flag, or for one name of a flag that takes NAME=VALUE."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, TyperOption)]
        collecting = copy.copy(self)
        collecting.params = [copy.copy(option) for option in options]
        for param in collecting.params:
            param.multiple = True
        given = collecting.make_parser(ctx).parse_args(list(args))[0]
        for option in options:
            name, values = option.opts[-1], given.get(option.name or "") or ()
            if not option.multiple:
                one_value_each("the command", ((name, value) for value in values))
            elif (option.metavar or "").startswith(("KEY=", "NAME=")):
                one_value_each(name, (value.partition("=")[::2] for value in values))
        return super().parse_args(ctx, args)


def _metavar(field: FieldInfo) -> str | None:
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    extra = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
    return str(extra.get("metavar") or "|".join(choices)) or None


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay strings here, so that pydantic alone decides what is valid."""
    kind: Any = bool if field.annotation is bool else str | None
    if get_origin(field.annotation) is list or name == CHECKPOINTS[0]:
        kind = list[str] | None
    listed = isinstance(field.default, list) and field.default
    default = listed[0] if listed else field.default
    if _metavar(field) == "SIZE" and default:
        default = format_size(default)
    unsaid = field.is_required() or default in (None, []) or default is False
    shown = "" if unsaid else f" Default: {default}."
    words = f"{field.description}{shown}"
    option = typer.Option(flag_of(name), metavar=_metavar(field), help=words, show_default=False)
    return _keyword(name, kind, option)


def _keyword(name: str, kind: Any, option: object) -> inspect.Parameter:
    default = False if kind is bool else None
    return inspect.Parameter(name, _KEYWORD, default=default, annotation=Annotated[kind, option])


def command(
    *chosen: str,
    model: type[BaseModel] = Options,
    parser: Callable[[dict[str, Any]], object] = lambda values: parse(Options, values),
) -> Callable[[CommandFunction], Callable[..., None]]:
    """Give a command --json, -v and a flag for each chosen option, and print what it returns.

    It gets the options as `options`, and `json` too if it has such a parameter.
    """

    chosen = tuple(name for name in chosen if name != CHECKPOINTS[1])  # It is the same flag.

    def decorate(function: CommandFunction) -> Callable[..., None]:
        own = inspect.signature(function, eval_str=True).parameters

        @functools.wraps(function)
        def run(**values: Any) -> None:
            kept = {name: values[name] for name in chosen if values[name] not in (None, [], False)}
            values["options"] = parser(kept)
            if output := function(**{name: values[name] for name in own}):
                output.show(values["json"])

        shown = [p for p in own.values() if p.name not in ("options", "json")]
        arguments = [p for p in shown if p.default is inspect.Parameter.empty]
        flags = [
            *(_parameter(name, model.model_fields[name]) for name in chosen),
            *(p.replace(kind=_KEYWORD) for p in shown if p not in arguments),
            *(_keyword(name, bool, option) for name, option in _EVERYWHERE.items()),
        ]
        run.__signature__ = inspect.Signature([*arguments, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in (*arguments, *flags)}
        return run

    return decorate
