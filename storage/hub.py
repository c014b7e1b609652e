"""Models on the Hugging Face hub, as `hf://org/name@commit/file`: names, listings and downloads."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from hloflow.spec.errors import InputError, StorageError, missing_extra
from hloflow.spec.generation import SOURCE_FILES
from hloflow.storage import checkpoint_safetensors, files

WEIGHT_FILES = (
    checkpoint_safetensors.SINGLE,
    checkpoint_safetensors.INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""Where a model's weights may be, in the order that transformers looks."""

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)

_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_URL = re.compile(r"hf://(?P<repo>[^@]+)@(?P<commit>[0-9a-f]{40})(/(?P<path>.*))?")
TIMEOUT_SECONDS = 60

Result = TypeVar("Result")


class _UnreachableError(StorageError):
    """The hub can't be asked, so the cache is all there is."""


def library() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import huggingface_hub.constants
        import huggingface_hub.errors
        import huggingface_hub.utils
    except ModuleNotFoundError:
        raise missing_extra("torch", "Reading from the Hugging Face hub") from None
    return huggingface_hub


def endpoint() -> str:
    return str(os.environ.get("HF_ENDPOINT") or library().constants.ENDPOINT).rstrip("/")


def _cache() -> str:
    return os.path.expanduser(os.environ.get("HF_HUB_CACHE") or library().constants.HF_HUB_CACHE)


def _repo_folder(repo: str) -> str:
    return os.path.join(_cache(), "--".join(("models", *repo.split("/"))))


def ask(what: str, request: Callable[[], Result], waits: tuple[float, ...] | None = None) -> Result:
    """A request's result. It is tried again after whatever may pass."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise _UnreachableError(
            f"{what} isn't in the Hugging Face cache, and HF_HUB_OFFLINE is set",
            "Unset it, or download the model first.",
        )
    import httpx2

    for wait in (*(RETRY_SECONDS if waits is None else waits), None):
        try:
            return request()
        except (httpx2.HTTPError, ConnectionError, library().errors.EntryNotFoundError) as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            if status < 500 and status not in (408, 429):
                raise _refusal(what, error, status) from None
            cause = (str(error) or type(error).__name__).splitlines()[0]
        if wait is not None:
            time.sleep(wait)
    raise _UnreachableError(
        f"can't fetch {what} from {endpoint()}: {cause}",
        "Check the network and HF_ENDPOINT, then run the same command again.",
    )


def _refusal(what: str, error: Exception, status: int) -> InputError:
    if isinstance(error, library().errors.GatedRepoError):
        return InputError(
            f"{what} is a gated model",
            "Accept its terms on its hub page, and set HF_TOKEN to a token of that account.",
        )
    if isinstance(error, library().errors.RevisionNotFoundError):
        return InputError(f"the hub has no revision {what}", "Use a branch, tag or commit of it.")
    return InputError(
        f"{what} isn't a local path, and the hub doesn't give it (HTTP {status})",
        "Check the name. For a private or gated model, set HF_TOKEN.",
    )


def is_name(text: str) -> bool:
    """Whether `text` has the form `org/name[@revision]`."""
    match = _NAME.fullmatch(text)
    return match is not None and ".." not in text and "--" not in match["repo"]


def resolve(name: str) -> str:
    """`org/name[@revision]` as `hf://org/name@commit`, which pins every later read."""
    name = name.removeprefix("hf://").rstrip("/")
    match = _NAME.fullmatch(name)
    if not match or not is_name(name):
        raise InputError(f"{name} isn't a path or a hub name", "Write it like org/name@revision.")
    repo, revision = match["repo"], match["revision"] or "main"
    if re.fullmatch("[0-9a-f]{40}", revision):
        return f"hf://{repo}@{revision}"
    ref = os.path.join(_repo_folder(repo), "refs", revision)
    known = files.read_bytes(ref).decode().strip() if files.stat(ref) else None
    api = library().HfApi(endpoint=endpoint())
    try:
        info = functools.partial(api.model_info, repo, revision=revision, timeout=TIMEOUT_SECONDS)
        commit = ask(name, info, () if known else None).sha
    except _UnreachableError:
        if not known:
            raise
        commit = known
    except library().errors.HFValidationError as error:
        raise InputError(f"{name} isn't a path or a hub name: {error}") from None
    if commit != known:
        with suppress(StorageError):  # This is what lets the same name work offline later.
            files.write_bytes(ref, commit.encode())
    return f"hf://{repo}@{commit}"


@dataclass(frozen=True)
class Place:
    repo: str
    commit: str
    path: str

    @classmethod
    def of(cls, url: str) -> Place:
        match = _URL.fullmatch(url)
        if not match or ".." in url.split("/"):
            raise InputError(f"{url} isn't a hub location", "Write it like org/name@revision.")
        return cls(match["repo"], match["commit"], match["path"] or "")

    @property
    def cached(self) -> str:
        return os.path.join(_repo_folder(self.repo), "snapshots", self.commit, self.path)


def cached_path(url: str) -> str | None:
    """The file's copy in the local Hugging Face cache, if it has one."""
    path = Place.of(url).cached
    return path if os.path.isfile(path) else None


@functools.cache
def _listing(origin: str, repo: str, commit: str) -> dict[str, int]:
    """`HfApi.list_repo_tree` has long retries of its own, which would delay offline use."""
    utils = library().utils

    def get(url: str) -> Any:
        response = utils.get_session().get(
            url, headers=utils.build_hf_headers(), follow_redirects=True, timeout=TIMEOUT_SECONDS
        )
        utils.hf_raise_for_status(response)
        return response

    sizes: dict[str, int] = {}
    url: str | None = f"{origin}/api/models/{repo}/tree/{commit}?recursive=true"
    while url:
        page = ask(f"{repo}@{commit}", functools.partial(get, url))
        sizes |= {each["path"]: each["size"] for each in page.json() if each["type"] == "file"}
        url = page.links.get("next", {}).get("url")
    return sizes


_OFFLINE: set[tuple[str, str]] = set()
"""The snapshots that the hub couldn't list, so that each costs only one round of retries."""


def file_sizes(place: Place) -> dict[str, int]:
    """The size of every file at the commit, or with no hub of those that are cached."""
    snapshot = Place(place.repo, place.commit, "").cached
    if (endpoint(), snapshot) not in _OFFLINE:
        try:
            return _listing(endpoint(), place.repo, place.commit)
        except _UnreachableError:
            if not os.path.isdir(snapshot):
                raise
            _OFFLINE.add((endpoint(), snapshot))
    return {name: info.size for name, info in files.list_files(snapshot).items()}


def download(url: str) -> None:
    """Fetch into the Hugging Face cache the files of a model that a conversion reads."""
    place = Place.of(url)
    sizes = file_sizes(place)

    def fetch(name: str) -> None:
        if name in sizes and not cached_path(files.join(url, name)):
            where = {"revision": place.commit, "endpoint": endpoint(), "cache_dir": _cache()}
            with files.explained("download", files.join(url, name)):
                get = functools.partial(library().hf_hub_download, place.repo, name, **where)
                ask(f"{place.repo}/{name}", get)

    for name in ("config.json", "adapter_config.json", *SOURCE_FILES):
        fetch(name)
    for choices in (ADAPTER_FILES, WEIGHT_FILES):
        if entry := next((name for name in choices if name in sizes), None):
            fetch(entry)
            if entry.endswith(".json"):
                index = files.require(files.join(url, entry))
                for shard in sorted(set(checkpoint_safetensors.weight_map(index).values())):
                    fetch(shard)
