"""`hloflow endpoint`. It needs only the runtime and its `endpoint` extra."""

from __future__ import annotations

import importlib.util
from typing import Annotated

from hloflow.cli.bundles import Key, NoExecutables, TargetName
from hloflow.cli.flags import BundlePath, command, flag
from hloflow.cli.output import Output, complain
from hloflow.spec.credentials import API_KEY
from hloflow.spec.errors import InputError, missing_extra


@command()
def endpoint(
    bundle: BundlePath,
    port: Annotated[int, flag("N", "The port to listen on. 0 takes a free one.")] = 8000,
    host: Annotated[str, flag("ADDRESS", "The address to listen on.")] = "127.0.0.1",
    model: Annotated[
        str | None, flag("NAME", "Answer only requests for this model. By default, any will do.")
    ] = None,
    max_requests: Annotated[
        int, flag("N", "How many may run or wait at once. Others get 429.")
    ] = 128,
    target: TargetName = None,
    no_executables: NoExecutables = False,
    key: Key = None,
    json: bool = False,
) -> None:
    """Serve a bundle with OpenAI's HTTP API, and follow its name when that moves."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise missing_extra("endpoint", "An endpoint")
    if max_requests < 1:
        raise InputError(f"--max-requests can't be {max_requests}", "Give 1 or more.")
    from hloflow.runtime.endpoint import server
    from hloflow.runtime.endpoint.following import Following

    with (
        server.bound(host, port) as listener,
        server.api_key(listener.getsockname()[1]) as (secret, kept),
    ):
        following = Following(bundle, key, target, not no_executables, complain)
        running = server.Endpoint(listener, following, secret, max_requests, model)
        name, url = following.served.name, running.url
        lines = [f"Serving {name} at {url}", f"  with the API key in {kept or API_KEY}"]
        Output({"url": url, "bundle": name, "key_file": kept}, lines).show(json)
        running.run()
