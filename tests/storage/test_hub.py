from __future__ import annotations

import json
import random

import huggingface_hub
import pytest

from hloflow.spec.errors import InputError, StorageError
from hloflow.storage import hub
from hloflow.storage.fs import files, hub_backend
from tests.hub_server import COMMIT, NAME, URL, serving
from tests.pipeline import tree

DATA = random.Random(0).randbytes(3_000_000)
NEWER = "f" * 40
SHARD = f"{URL}/shard.safetensors"


@pytest.fixture
def server(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    index = {"weight_map": {"w": "shard.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "shard.safetensors").write_bytes(DATA)
    for name in ("config.json", "pytorch_model.bin", "stray.safetensors"):
        (folder / name).write_text("{}")
    with serving(folder, tmp_path / "cache") as running:
        yield running


def test_a_name_is_pinned_to_its_commit(server):
    assert {hub.resolve(f"{NAME}{at}") for at in ("", "@v1", f"@{COMMIT}")} == {URL}


@pytest.mark.parametrize(
    ("name", "message"),
    [("acme/absent", "Check the name"), (f"{NAME}@v2", "no revision"), ("a/b/c", "hub name")],
)
def test_unknown_names_are_refused(server, name, message):
    with pytest.raises(InputError, match=message):
        hub.resolve(name)


def test_a_gated_model_needs_its_token(server, monkeypatch):
    server.token = "hf_granted"
    with pytest.raises(InputError, match=r"(?s)is a gated model.*HF_TOKEN"):
        hub.resolve(NAME)
    monkeypatch.setenv("HF_TOKEN", server.token)
    assert files.read_bytes(f"{hub.resolve(NAME)}/config.json") == b"{}"


def test_a_range_fetches_only_its_bytes(server):
    assert b"".join(map(bytes, files.read_chunks(SHARD, 1000, 500))) == DATA[1000:1500]
    assert server.sent == {"shard.safetensors": 500}
    assert files.stat(f"{URL}/absent") is None


@pytest.mark.parametrize("faults", [["503", "cut"], ["no ranges"]])
def test_a_read_outlasts_passing_faults(server, faults):
    server.faults = list(faults)
    assert files.read_bytes(SHARD, 70_000, 100_000) == DATA[70_000:170_000]


def test_a_lasting_fault_is_a_storage_error(server):
    server.faults = ["503"] * 20
    with pytest.raises(StorageError, match="can't fetch"):
        files.read_bytes(SHARD)


def test_download_fetches_what_is_needed_once_and_changes_no_version(server):
    before = files.stat(SHARD)
    hub.download(URL)
    hub.download(URL)
    assert files.read_bytes(SHARD) == DATA
    assert files.stat(SHARD) == before
    assert set(server.sent) == {"config.json", "model.safetensors.index.json", "shard.safetensors"}
    assert server.sent["shard.safetensors"] == len(DATA)


@pytest.mark.parametrize("at", ["", "@v1"])
def test_what_was_downloaded_serves_offline(server, monkeypatch, at):
    hub.download(hub.resolve(NAME + at))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    server.requests.clear()
    assert hub.resolve(NAME + at) == URL
    assert files.read_bytes(SHARD) == DATA
    assert files.stat(f"{URL}/model.safetensors") is None
    with pytest.raises(StorageError, match="acme/other"):
        hub.resolve("acme/other")
    assert not server.requests


@pytest.mark.parametrize("status", [429, 503])
def test_a_failed_request_never_pins_a_name_to_an_older_commit(server, status):
    hub.download(hub.resolve(NAME))
    server.commit, server.refusals = NEWER, [status]
    assert hub.resolve(NAME) == f"hf://{NAME}@{NEWER}"
    assert sum(server.waits) >= (100 if status == 429 else 1)
    server.refusals = [status] * 50
    with pytest.raises(StorageError, match="HF_HUB_OFFLINE=1"):
        hub.resolve(NAME)


def test_a_failed_listing_does_not_hide_the_files_that_are_not_cached(server):
    hub.download(URL)
    hub_backend._listing.cache_clear()
    server.refusals = [503] * 50
    with pytest.raises(StorageError, match="can't fetch"):
        files.stat(f"{URL}/stray.safetensors")


def test_planning_leaves_the_users_offline_model_usable(server, tmp_path):
    def fetch(**how):
        where = {"cache_dir": tmp_path / "cache", "endpoint": hub_backend.endpoint()}
        return huggingface_hub.hf_hub_download(NAME, "config.json", **where, **how)

    theirs, server.commit = fetch(), NEWER
    before = tree(tmp_path / "cache")
    assert files.read_bytes(f"{hub.resolve(NAME)}/config.json") == b"{}"
    assert tree(tmp_path / "cache") == before
    assert fetch(local_files_only=True) == theirs


@pytest.mark.parametrize("link", [None, "signed"])
def test_a_long_range_costs_no_request_for_each_chunk(server, monkeypatch, link):
    monkeypatch.setattr(files, "REMOTE_CHUNK_BYTES", 1 << 16)
    server.link = link
    for start in (0, 1_000_000, 2_000_000):
        read = b"".join(map(bytes, files.read_chunks(SHARD, start, 1_000_000)))
        assert read == DATA[start:][:1_000_000]
    assert sum("/resolve/" in request for request in server.requests) == (1 if link else 4)


def test_an_expired_link_is_asked_for_again(server):
    for server.link in ("first", "second"):
        assert files.read_bytes(SHARD, 5, 10) == DATA[5:15]


def test_download_fetches_a_sentence_transformers_modules(server):
    paths = ["", "1_Pooling", "2_Dense", "3_Dense", "4_Normalize"]
    wanted = {
        "modules.json": json.dumps([{"path": path} for path in paths]),
        "sentence_bert_config.json": "{}",
        "config_sentence_transformers.json": "{}",
        **{f"{path}/config.json": path for path in paths[1:4]},
        "2_Dense/model.safetensors": "weights",
        "3_Dense/pytorch_model.bin": "older weights",
    }
    unwanted = {"2_Dense/pytorch_model.bin": "the same again", "onnx/config.json": "{}"}
    for name, text in (wanted | unwanted).items():
        files.write_bytes(str(server.folder / name), text.encode())
    assert files.stat(f"{URL}/2_Dense/config.json").size == 7
    assert files.read_bytes(f"{URL}/2_Dense/config.json") == b"2_Dense"
    hub.download(URL)
    assert {name for name in wanted | unwanted if hub_backend.cached_path(f"{URL}/{name}")} == set(
        wanted
    )


def test_the_hub_is_never_written(server):
    with pytest.raises(InputError, match="only read"):
        files.write_bytes(f"{URL}/new", b"")
