from __future__ import annotations

import json
import random

import pytest

from hloflow.spec.errors import InputError, StorageError
from hloflow.storage import files, hub
from tests.hub_server import COMMIT, NAME, URL, serving

DATA = random.Random(0).randbytes(3_000_000)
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
    server.faults = ["503"] * 3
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


@pytest.mark.parametrize("how", ["switched off", "unreachable"])
def test_the_cache_serves_when_the_hub_cannot(server, monkeypatch, how):
    hub.download(hub.resolve(NAME))
    hub._listing.cache_clear()
    if how == "switched off":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    else:
        server.down = True
    assert hub.resolve(NAME) == URL
    assert files.read_bytes(SHARD) == DATA
    assert files.stat(f"{URL}/model.safetensors") is None
    with pytest.raises(StorageError, match="acme/other"):
        hub.resolve("acme/other")


def test_the_hub_is_never_written(server):
    with pytest.raises(InputError, match="only read"):
        files.write_bytes(f"{URL}/new", b"")
