"""Models on the Hugging Face hub: from a name to `hf://org/name@commit`, and downloads."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

from hloflow.spec import digests
from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.generation import ENCODER_FILES, PROCESSOR_FILES, SOURCE_FILES
from hloflow.storage.cache import Cache, default_root
from hloflow.storage.checkpoints.table import INDEX, SINGLE, weight_map
from hloflow.storage.fs import files, hub_backend
from hloflow.storage.fs.hub_backend import (
    HubPath,
    asking,
    cache_folder,
    endpoint,
    is_offline,
    library,
)

WEIGHT_FILES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""Where a model's weights may be, in the order that transformers looks."""

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_MODULES = "modules.json"
_SMALL_FILES = (
    *("config.json", "adapter_config.json", *SOURCE_FILES, *PROCESSOR_FILES),
    *(_MODULES, *ENCODER_FILES, "config_sentence_transformers.json"),
)

_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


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
    if is_offline():
        if not (commit := _cached_commit(repo, revision)):
            raise hub_backend.not_cached(name)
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
            "GET", url, headers=utils.build_hf_headers(), timeout=hub_backend.TIMEOUT_SECONDS
        )
        utils.hf_raise_for_status(response)
        try:
            return str(response.json()["sha"])
        except (ValueError, KeyError, TypeError):
            raise ConnectionError("it doesn't answer as a hub does") from None


def _cached_commit(repo: str, revision: str) -> str | None:
    with suppress(library().errors.RevisionResolutionError):
        where = {"revision": revision, "cache_dir": cache_folder(), "local_files_only": True}
        return str(library().HfApi().resolve_revision(repo, **where).resolved)
    return None


def _revision_key(repo: str, commit: str) -> str:
    """Where our own cache keeps the branch or tag that a commit was asked for by."""
    return digests.digest_of("hub revision", endpoint(), repo, commit)


def _make_usable_offline(place: HubPath) -> None:
    """Point the cache's branch or tag at a commit, which only a finished download may do."""
    entry = Cache(default_root()).get("exports", _revision_key(place.repo, place.commit))
    if entry and _cached_commit(place.repo, revision := entry.decode()) != place.commit:
        with suppress(HloflowError), asking(place.repo):
            if _current_commit(place.repo, revision) == place.commit:
                api = library().HfApi(endpoint=endpoint())
                with suppress(library().errors.RevisionResolutionError):
                    api.resolve_revision(place.repo, revision=revision, cache_dir=cache_folder())


def download(url: str, announce: Callable[[str], None] = lambda _: None) -> None:
    """Fetch into the Hugging Face cache the files that a conversion reads, announcing each."""
    place = HubPath.of(url)
    for folder in dict.fromkeys(["", *_module_folders(url)]):
        _download_folder(place, posixpath.join(place.path, folder), announce)
    if not is_offline():
        _make_usable_offline(place)


def _module_folders(url: str) -> list[str]:
    """The folders of a sentence-transformers model. Its reader reports a malformed list."""
    place = HubPath.of(url)
    if _fetch(place, posixpath.join(place.path, _MODULES)):
        with suppress(ValueError, KeyError, TypeError):
            modules = json.loads(files.read_bytes(files.join(url, _MODULES)))
            return [str(module["path"]) for module in modules]
    return []


def _download_folder(place: HubPath, folder: str, announce: Callable[[str], None]) -> None:
    def fetch(name: str) -> str | None:
        announce(name)
        return _fetch(place, posixpath.join(folder, name))

    for name in _SMALL_FILES:
        fetch(name)
    for choices in (ADAPTER_FILES, WEIGHT_FILES):
        entry = next(filter(None, map(fetch, choices)), "")
        if entry.endswith(".json"):
            shards = weight_map(files.require(entry)).values()
            for shard in sorted(set(shards)):
                fetch(shard)


def _fetch(place: HubPath, path: str) -> str | None:
    """The URL of one of the commit's files, once it is cached; None if it has no such file."""
    if path not in hub_backend.file_sizes(place):
        return None
    url = f"hf://{place.repo}@{place.commit}/{path}"
    if not hub_backend.cached_path(url):
        where = {"revision": place.commit, "endpoint": endpoint(), "cache_dir": cache_folder()}
        with files.explained("download", url), asking(f"{place.repo}/{path}"):
            library().hf_hub_download(place.repo, path, **where)
    return url
