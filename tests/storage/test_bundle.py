import shutil

import pytest

from hloflow.spec.errors import InputError, IntegrityError
from hloflow.storage.bundle import Bundle
from tests.pipeline import convert_directly, tree


@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_changed_byte_in_any_file_fails_verify_and_names_it(store, example, tmp_path, hloflow):
    convert_directly(example, tmp_path / "b", store=store)
    assert hloflow("verify", tmp_path / "b").code == 0
    for name, data in tree(tmp_path / "b").items():
        for at in (0, 20 % len(data), len(data) // 2, len(data) - 1):
            (tmp_path / "b" / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            outcome = hloflow("verify", tmp_path / "b", "--json")
            assert (outcome.code, outcome.json["damaged"]) == (3, [name])
            assert name in outcome.err
        (tmp_path / "b" / name).write_bytes(data)


@pytest.mark.parametrize("path", ["../outside", "/etc/passwd", "s3://bucket/key", "a/../../b"])
def test_manifest_that_points_outside_is_refused(path, llama_bundle, tmp_path):
    manifest = Bundle.open(llama_bundle).manifest
    moved = manifest.model_copy(update={"programs": dict.fromkeys(manifest.programs, path)})
    (tmp_path / "manifest.json").write_bytes(moved.encode())
    with pytest.raises(InputError, match="leads outside the bundle"):
        Bundle.open(tmp_path)


def test_link_that_leads_outside_is_not_followed(llama_bundle, tmp_path):
    shutil.copytree(llama_bundle, tmp_path / "b", ignore=shutil.ignore_patterns("weights"))
    (tmp_path / "b" / "weights").symlink_to(llama_bundle / "weights")
    with pytest.raises(IntegrityError, match="leads outside"):
        Bundle.open(tmp_path / "b").weights["model.norm.weight"].read()


def test_newer_format_asks_for_an_upgrade(llama_bundle, tmp_path):
    newer = Bundle.open(llama_bundle).manifest.model_copy(update={"format_version": 2})
    (tmp_path / "manifest.json").write_bytes(newer.encode())
    with pytest.raises(InputError, match="Upgrade hloflow"):
        Bundle.open(tmp_path)
