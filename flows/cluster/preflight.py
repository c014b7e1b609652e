"""Checks of the workers of a cluster that we didn't start on this machine."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import httpx

from hloflow.spec.errors import InputError
from hloflow.tasks.steps.dest import guards

_SAME_IMAGE = "Start the workers from the same image or environment as this command."
_REQUIRED = ("hloflow", "jax", "jaxlib", "prefect", "prefect-dask", "pydantic")
_OPTIONAL = ("torch", "transformers", "libtpu", "jax-cuda12-pjrt", "jax-cuda13-pjrt")
"""A worker may lack these, and a task that needs one then says so."""


def ask(client: Any, question: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    """Each worker's answer. `Client.run` alone would stall the worker's event loop."""

    async def in_thread() -> Any:
        return await asyncio.to_thread(question, *arguments)

    answers = client.run(in_thread, on_error="return")
    # The scheduler deals with a worker that has just died.
    answers = {name: each for name, each in answers.items() if not isinstance(each, OSError)}
    for name, answer in answers.items():
        if isinstance(answer, Exception):
            raise InputError(f"the worker {name} can't run our code: {answer!r}", _SAME_IMAGE)
    return answers


def require_our_versions(client: Any) -> None:
    names = (*_REQUIRED, *_OPTIONAL)

    def versions() -> dict[str, str]:
        """Sent by value, since the worker may not have hloflow at all."""
        from importlib import metadata

        found = {"Python": "{}.{}".format(*sys.version_info)}
        for name in names:
            try:  # noqa: SIM105
                found[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                pass
        return found

    ours = versions()
    for worker, theirs in ask(client, versions).items():
        differing = [
            f"{name} {theirs.get(name, 'is missing')} (here {version})"
            for name, version in ours.items()
            # A local label such as +cpu names the build, and not the release.
            if theirs.get(name, version if name in _OPTIONAL else "").partition("+")[0]
            != version.partition("+")[0]
        ]
        if differing:
            raise InputError(
                f"the worker {worker} has other versions: {', '.join(differing)}",
                _SAME_IMAGE,
            )


def require_reach(client: Any, sources: Sequence[str], dest: str | None) -> None:
    with guards.marker_in(dest) if dest else nullcontext() as marker:
        answers = ask(client, guards.out_of_reach, sources, marker)
    for worker, problem in answers.items():
        if problem:
            raise InputError(
                f"the worker {worker} {problem}",
                "SOURCE and DEST must be in an object store that every worker has credentials for,",
                "or in a folder that every worker mounts at the same path.",
            )


def all_reach_prefect(client: Any, api_url: str) -> bool:
    return all(ask(client, _answers, api_url).values())


def _answers(api_url: str) -> bool:
    try:
        httpx.get(f"{api_url.rstrip('/')}/health", timeout=20)
    except httpx.TransportError as error:
        return "SSL" in str(error)  # Prefect's own client has the settings for that.
    return True
