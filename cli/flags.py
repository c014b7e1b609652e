"""Command-line flags, made from the one declaration of the options."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from hloflow.spec.options import Options, flag_of, parse_options
from hloflow.spec.sizes import format_size

Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, on failure too.")]
Verbose = Annotated[
    bool, typer.Option("-v", "--verbose", help="Show Prefect's, Dask's and XLA's logs.")
]


def _metavar(field: FieldInfo) -> str | None:
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    extra = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
    return str(extra.get("metavar") or "|".join(choices)) or None


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay strings here, so that pydantic alone decides what is valid."""
    kind: Any = bool if field.annotation is bool else str | None
    if get_origin(field.annotation) is list:
        kind = list[str] | None
    default = (
        field.default[0] if isinstance(field.default, list) and field.default else field.default
    )
    if _metavar(field) == "SIZE" and default:
        default = format_size(default)
    unsaid = field.is_required() or default in (None, []) or default is False
    shown = "" if unsaid else f" Default: {default}."
    option = typer.Option(
        flag_of(name),
        metavar=_metavar(field),
        help=f"{field.description}{shown}",
        show_default=False,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if kind is bool else None,
        annotation=Annotated[kind, option],
    )


def with_options(
    *names: str,
    model: type[BaseModel] = Options,
    parse: Callable[[dict[str, Any]], object] = parse_options,
) -> Callable[[Command], Command]:
    """Give a command a flag for each named option, or for all; it gets them as `options`."""
    chosen = names or tuple(model.model_fields)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {name: values.pop(name) for name in chosen}
            kept = {name: value for name, value in given.items() if value not in (None, [], False)}
            command(options=parse(kept), **values)

        own = [
            p
            for p in inspect.signature(command, eval_str=True).parameters.values()
            if p.name != "options"
        ]
        arguments = [p for p in own if p.default is inspect.Parameter.empty]
        flags = [p.replace(kind=p.KEYWORD_ONLY) for p in own if p not in arguments]
        made = [_parameter(name, model.model_fields[name]) for name in chosen]
        signature = inspect.Signature([*arguments, *made, *flags])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        return run

    return decorate
