"""Models on the Hugging Face hub, as `hf://org/name@commit/file`: names, listings and downloads.

`huggingface_hub` makes the requests, waits out rate limits and faults, and alone writes its cache.
"""

from __future__ import annotations

import functools
import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from hloflow.spec import digests
from hloflow.spec.errors import (
    HloflowError,
    InputError,
    StorageError,
    TransientStorageError,
    missing_extra,
)
from hloflow.spec.generation import SOURCE_FILES
from hloflow.storage.cache import Cache, default_root
from hloflow.storage.checkpoints import safetensors
from hloflow.storage.fs import files

WEIGHT_FILES = (
    safetensors.SINGLE,
    safetensors.INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""Where a model's weights may be, in the order that transformers looks."""

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_MODULES = "modules.json"
_SMALL_FILES = (
    *("config.json", "adapter_config.json", *SOURCE_FILES),
    *(_MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"),
)

_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_URL = re.compile(r"hf://(?P<repo>[^@]+)@(?P<commit>[0-9a-f]{40})(/(?P<path>.*))?")
TIMEOUT_SECONDS = 60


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


def _is_offline() -> bool:
    """Only this lets the cache stand in for the hub: a failed request never does."""
    asked = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    return asked or bool(library().is_offline_mode())


def _not_cached(what: str) -> StorageError:
    return StorageError(
        f"{what} isn't in the Hugging Face cache, and HF_HUB_OFFLINE is set",
        "Unset it, or download the model first.",
    )


@contextmanager
def asking(what: str) -> Iterator[None]:
    """Explain a request that failed, once the library has given up on it."""
    if _is_offline():
        raise _not_cached(what)
    httpx = library().utils.httpx  # Which package that is depends on the release.
    try:
        yield
    except (httpx.HTTPError, ConnectionError, library().errors.EntryNotFoundError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 500)
        if status < 500 and status not in (408, 429):
            raise _refusal(what, error, status) from None
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise TransientStorageError(
            f"can't fetch {what} from {endpoint()}: {cause}",
            "Check the network and HF_ENDPOINT, then run the same command again.",
            "To use what the Hugging Face cache has, however old, set HF_HUB_OFFLINE=1.",
        ) from None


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
    try:
        library().utils.validate_repo_id(repo)
    except library().errors.HFValidationError as error:
        raise InputError(f"{name} isn't a path or a hub name: {error}") from None
    if _is_offline():
        if not (commit := _cached_commit(repo, revision)):
            raise _not_cached(name)
    else:
        commit = _current_commit(repo, revision)
        Cache(default_root()).put("exports", _revision_key(repo, commit), revision.encode())
    return f"hf://{repo}@{commit}"


def _current_commit(repo: str, revision: str) -> str:
    """`HfApi.model_info` doesn't wait out a 429, and `resolve_revision` falls back on the cache."""
    utils = library().utils
    url = f"{endpoint()}/api/models/{repo}/revision/{quote(revision, safe='')}"
    with asking(repo if revision == "main" else f"{repo}@{revision}"):
        response = utils.http_backoff(
            "GET", url, headers=utils.build_hf_headers(), timeout=TIMEOUT_SECONDS
        )
        utils.hf_raise_for_status(response)
        try:
            return str(response.json()["sha"])
        except (ValueError, KeyError, TypeError):
            raise ConnectionError("it doesn't answer as a hub does") from None


def _cached_commit(repo: str, revision: str) -> str | None:
    with suppress(library().errors.RevisionResolutionError):
        where = {"revision": revision, "cache_dir": _cache(), "local_files_only": True}
        return str(library().HfApi().resolve_revision(repo, **where).resolved)
    return None


def _revision_key(repo: str, commit: str) -> str:
    """Where our own cache keeps the branch or tag that a commit was asked for by."""
    return digests.digest_of("hub revision", endpoint(), repo, commit)


def _make_usable_offline(place: Place) -> None:
    """Point the cache's branch or tag at a commit, which only a finished download may do."""
    entry = Cache(default_root()).get("exports", _revision_key(place.repo, place.commit))
    if entry and _cached_commit(place.repo, revision := entry.decode()) != place.commit:
        with suppress(HloflowError), asking(place.repo):
            if _current_commit(place.repo, revision) == place.commit:
                api = library().HfApi(endpoint=endpoint())
                with suppress(library().errors.RevisionResolutionError):
                    api.resolve_revision(place.repo, revision=revision, cache_dir=_cache())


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
    with asking(f"{repo}@{commit}"):
        tree = (
            library().HfApi(endpoint=origin).list_repo_tree(repo, revision=commit, recursive=True)
        )
        return {each.path: each.size for each in tree if isinstance(each, library().RepoFile)}


def file_sizes(place: Place) -> dict[str, int]:
    """The size of every file at the commit, or when offline of those that are cached."""
    if not _is_offline():
        return _listing(endpoint(), place.repo, place.commit)
    if cached := files.list_files(Place(place.repo, place.commit, "").cached):
        return {name: info.size for name, info in cached.items()}
    raise _not_cached(f"{place.repo}@{place.commit}")


def download(url: str) -> None:
    """Fetch into the Hugging Face cache the files of a model that a conversion reads."""
    place = Place.of(url)
    for folder in dict.fromkeys(["", *_module_folders(url)]):
        _download_folder(place, posixpath.join(place.path, folder))
    if not _is_offline():
        _make_usable_offline(place)


def _module_folders(url: str) -> list[str]:
    """Those of a sentence-transformers model. Its reader explains a list that makes no sense."""
    place = Place.of(url)
    if _fetch(place, posixpath.join(place.path, _MODULES)):
        with suppress(ValueError, KeyError, TypeError):
            modules = json.loads(files.read_bytes(files.join(url, _MODULES)))
            return [str(module["path"]) for module in modules]
    return []


def _download_folder(place: Place, folder: str) -> None:
    def fetch(name: str) -> str | None:
        return _fetch(place, posixpath.join(folder, name))

    for name in _SMALL_FILES:
        fetch(name)
    for choices in (ADAPTER_FILES, WEIGHT_FILES):
        entry = next(filter(None, map(fetch, choices)), "")
        if entry.endswith(".json"):
            shards = safetensors.weight_map(files.require(entry)).values()
            for shard in sorted(set(shards)):
                fetch(shard)


def _fetch(place: Place, path: str) -> str | None:
    """The URL of one of the commit's files, once it is cached; None if it has no such file."""
    if path not in file_sizes(place):
        return None
    url = f"hf://{place.repo}@{place.commit}/{path}"
    if not cached_path(url):
        where = {"revision": place.commit, "endpoint": endpoint(), "cache_dir": _cache()}
        with files.explained("download", url), asking(f"{place.repo}/{path}"):
            library().hf_hub_download(place.repo, path, **where)
    return url
