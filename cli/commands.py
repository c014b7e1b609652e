"""The sub-commands, and how every failure becomes an exit code."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from hloflow.cli import (
    audit,
    batch,
    bundles,
    cache,
    convert,
    endpoint,
    export,
    generate,
    series,
    targets,
)
from hloflow.cli.flags import OneValueEach
from hloflow.cli.output import columns, complain
from hloflow.cli.signals import Signals
from hloflow.spec.errors import HloflowError, InputError

_BEYOND_THE_RUNTIME = ("prefect", "prefect_dask", "dask", "distributed", "httpx")

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    convert.convert,
    convert.plan,
    bundles.inspect,
    bundles.run,
    generate.generate,
    endpoint.endpoint,
    bundles.verify,
    bundles.validate,
    export.export,
    export.ops,
    batch.batch,
    batch.serve,
    series.list_,
    series.promote,
    series.prune,
    targets.targets,
    audit.diff,
    audit.reproduce,
    cache.cache,
):
    _summary = (_command.__doc__ or "").partition("\n")[0]
    app.command(_command.__name__.rstrip("_"), cls=OneValueEach, short_help=_summary)(_command)


def _print_versions(asked: bool) -> None:
    if asked:
        from hloflow.runtime.targets.toolkit import versions

        print(*columns(versions().items(), indent=""), sep="\n")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_versions,
            help="Print the versions of hloflow, and of the compilers and frameworks installed.",
        ),
    ] = False,
) -> None:
    """Turn LLaMA-scale checkpoints and StableHLO exports into validated, deployable bundles."""


def _prepared(arguments: Sequence[str]) -> list[str]:
    """Allow -v and --json before the sub-command, and --weights with no pattern."""
    words = list(arguments) or ["--help"]
    while len(words) > 1 and words[0] in ("-v", "--verbose", "--json") and words[-1] != words[0]:
        words.append(words.pop(0))
    if "--weights" in words:
        after = words.index("--weights") + 1
        no_path_yet = after == 2 and len([w for w in words[2:] if not w.startswith("-")]) == 1
        if after == len(words) or words[after].startswith("-") or no_path_yet:
            words.insert(after, "*")
    return words


def _set_up_logs(verbose: bool) -> None:
    if verbose:
        os.environ["HLOFLOW_VERBOSE"] = "1"
    else:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("hloflow")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.handlers[0].setFormatter(logging.Formatter("warning: %(message)s"))


def _dispatch(words: list[str]) -> None:
    command = typer.main.get_command(app)
    try:
        with command.make_context("hloflow", words) as context:
            command.invoke(context)
    except ModuleNotFoundError as error:
        if error.name in ("hloflow.flows", "hloflow.tasks"):
            raise InputError(
                "this needs the whole of hloflow, and only hloflow-runtime is installed",
                "Run it where hloflow is installed, or uninstall hloflow-runtime and install that.",
            ) from None
        if error.name in _BEYOND_THE_RUNTIME:
            raise InputError(
                f"converting needs {error.name}, which isn't installed",
                "Install hloflow again without --no-deps.",
            ) from None
        raise
    except UnicodeEncodeError as error:
        if error.encoding == "utf-8":
            raise
        raise InputError(
            f"this locale's encoding, {error.encoding}, lacks {error.object[error.start]!a}",
            "Set PYTHONUTF8=1, or use a UTF-8 locale.",
        ) from None
    except typer.Exit:
        return
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer doesn't export its usage error's class.
            raise
        path = getattr(getattr(error, "ctx", None), "command_path", "hloflow")
        raise InputError(error.format_message(), f"See `{path} --help`.") from None


def run(arguments: Sequence[str], signals: Signals) -> int:
    words = _prepared(arguments)
    _set_up_logs(verbose="-v" in words or "--verbose" in words)
    details: dict[str, Any] = {}
    try:
        with signals:
            _dispatch(words)
        return 0
    except HloflowError as error:
        code, message, details = error.exit_code, str(error), error.details
    except KeyboardInterrupt:
        code, message = 128 + signals.first, "interrupted; the same command resumes from here"
    except BrokenPipeError:  # The pipe's reader has closed it, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        traceback.print_exc()
        code, message = 1, f"this is a bug in hloflow ({type(error).__name__}); please report it"
    complain(f"error: {message}")
    if "--json" in words:
        print(json.dumps({"status": "failed", **details, "error": message, "exit_code": code}))
    return code
