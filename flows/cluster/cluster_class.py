"""A cluster that a Dask cluster class starts for one run: dask-jobqueue's, dask-kubernetes'."""

from __future__ import annotations

import importlib
import inspect
import json
import os
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Scheduler, SpecCluster
from distributed.deploy import Cluster

from hloflow.flows import dashboard
from hloflow.flows.cluster.keys import temporary_keys
from hloflow.spec import credentials
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options

_VARIABLE = re.compile(r"\$\{(\w+)\}")


def cluster_arguments(options: Options) -> dict[str, Any]:
    """`cluster_arg`, parsed. Its `${VARIABLE}`s are still to be filled in."""
    if options.cluster_class and options.scheduler:
        raise InputError("--cluster-class starts a cluster, and --scheduler names one", "Pass one.")
    if options.cluster_arg and not options.cluster_class:
        raise InputError("--cluster-arg needs --cluster-class", "Name the class that takes it.")
    arguments: dict[str, Any] = {}
    for argument in options.cluster_arg:
        name, equals, value = argument.partition("=")
        if not equals or not name.isidentifier():
            raise InputError("each --cluster-arg is NAME=VALUE", "Write it like cores=8.")
        if credentials.in_argument(argument):
            raise InputError(
                f"--cluster-arg {name} holds a secret, and a run's parameters are stored",
                "Put it in an environment variable, and write ${VARIABLE} in its place.",
            )
        arguments[name] = value
        with suppress(ValueError):
            arguments[name] = json.loads(value)
    return arguments


def _filled_in(value: Any) -> Any:
    def look_up(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise InputError(f"--cluster-arg uses {variable[0]}, which isn't set", "Export it.")
        return os.environ[variable[1]]

    if isinstance(value, dict):
        return {key: _filled_in(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_filled_in, value))
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


def _find_class(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"can't import --cluster-class {name}: {error}",
            "Install its package, and give its full name, like dask_jobqueue.SLURMCluster.",
        ) from None
    # The name can come from a form, so it mustn't be a way to call just anything.
    if not isinstance(found, type) or not issubclass(found, Cluster):
        raise InputError(f"{name} isn't a Dask cluster class", "Name a subclass of Dask's Cluster.")
    return found


def _needs_keys(kind: Any, arguments: dict[str, Any]) -> bool:
    """Whether the class takes keys, and the user has chosen neither any nor another protocol."""
    configured = dask.config.get("distributed.comm.require-encryption") and dask.config.get(
        "distributed.comm.tls.scheduler.cert"
    )
    over_tls = str(arguments.get("protocol", "tls")).startswith("tls")
    takes_keys = "security" in inspect.signature(kind).parameters
    return takes_keys and over_tls and not configured and arguments.get("security", True) is True


@contextmanager
def started(name: str, options: Options) -> Iterator[Any]:
    kind, arguments = _find_class(name), _filled_in(cluster_arguments(options))
    if _needs_keys(kind, arguments):
        arguments["security"] = temporary_keys()
    try:
        with warnings.catch_warnings():
            # dask-jobqueue says that its private key files go in the current folder.
            warnings.filterwarnings("ignore", "Using a temporary security object")
            made = kind(**arguments)
    except Exception as error:  # Each cluster manager has errors of its own.
        raise InputError(
            f"can't start {name}: {error}", "Check its --cluster-arg values against its docs."
        ) from None
    with ExitStack() as held:
        # dask-jobqueue leaves its key files to the collector, which the command skips at exit.
        for each in vars(made).values():
            if isinstance(each, tempfile._TemporaryFileWrapper):
                held.enter_context(each)
        held.enter_context(made)
        # A scheduler elsewhere belongs to its manager, whose probes must still reach it.
        if isinstance(getattr(made, "scheduler", None), Scheduler):
            dashboard.lock(made)
        # dask-jobqueue starts with no workers.
        if options.workers or getattr(made, "worker_spec", None) == {}:
            made.scale(options.workers or 1)
            if isinstance(made, SpecCluster):
                held.enter_context(_replacing_ended_jobs(made, options.workers or 1))
        yield made


@contextmanager
def _replacing_ended_jobs(cluster: Any, workers: int) -> Iterator[None]:
    """`scale` counts a job that was preempted or ran out of time, so it never starts another."""
    patience = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
    seen: dict[Any, float] = {}
    leaving = threading.Event()

    def replace_ended() -> None:
        names = {str(each["name"]) for each in cluster.scheduler_info["workers"].values()}
        for job, spec in list(cluster.worker_spec.items()):
            if any(f"{job}{suffix}" in names for suffix in spec.get("group", [""])):
                seen[job] = time.monotonic()
            elif job in seen and time.monotonic() - seen[job] > patience:
                cluster.worker_spec.update(cluster.new_worker_spec())
                del cluster.worker_spec[job], seen[job]
                cluster.scale(workers)

    def keep_looking() -> None:
        while not leaving.wait(1):
            cluster.loop.add_callback(replace_ended)  # Its state changes only on its own loop.

    looking = threading.Thread(target=keep_looking, daemon=True)
    looking.start()
    try:
        yield
    finally:
        leaving.set()
        looking.join()
