import shutil

import pytest

from hloflow.spec.errors import InputError, IntegrityError
from hloflow.spec.manifest import FORMAT_VERSION
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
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
    newer = Bundle.open(llama_bundle).manifest.replace(format_version=FORMAT_VERSION + 1)
    (tmp_path / "manifest.json").write_bytes(newer.encode())
    with pytest.raises(InputError, match="Upgrade hloflow"):
        Bundle.open(tmp_path)


@pytest.fixture(scope="module")
def bundles(example, tmp_path_factory):
    """The example in each store, and with other weights in files of the same names and sizes."""
    folder = tmp_path_factory.mktemp("bundles")
    text = example.read_text()
    at = text.index('dense<"0x') + 9
    (folder / "other.mlir").write_text(text[:at] + "01"[text[at] == "0"] + text[at + 1 :])
    for store in ("safetensors", "zarr"):
        convert_directly(example, folder / store, store=store)
    return folder


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("against", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_changed_byte_in_any_file_fails_validate(
    store, against, bundles, example, tmp_path, hloflow
):
    bundle = shutil.copytree(bundles / store, tmp_path / "b")
    words = ["validate", bundle, "--json", *(["--against", example] if against else [])]
    assert hloflow(*words).code == 0
    places = [(name, at) for name, data in tree(bundle).items() for at in (20 % len(data), -1)]
    weights = Bundle.open(bundle).manifest.weights.values()
    for name, at in places + [(w.path, w.offset) for w in weights if w.offset]:
        flip(bundle / name, at)
        outcome = hloflow(*words)
        assert (outcome.code, outcome.json.get("damaged")) == (3, [name])
        flip(bundle / name, at)


@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_validation_is_left_to_read_the_weights_that_it_runs(store, bundles, tmp_path):
    bundle = Bundle.open(shutil.copytree(bundles / store, tmp_path / "b"))
    weight = bundle.manifest.weights["const0"]
    flip(tmp_path / "b" / weight.path / ("" if weight.offset else "c.0.0"), weight.offset or 0)
    bundle.verify_for_validation()
    idle = {
        name: f.model_copy(update={"stages": ()}) for name, f in bundle.manifest.functions.items()
    }
    with pytest.raises(IntegrityError):
        Bundle(
            bundle.root, bundle.manifest.model_copy(update={"functions": idle})
        ).verify_for_validation()


@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_reader_during_overwrite_gets_one_bundle_or_is_told(store, bundles, tmp_path, monkeypatch):
    dest = shutil.copytree(bundles / store, tmp_path / "b")
    early, unused = Bundle.open(dest), Bundle.open(dest)
    rows = {early.manifest.weights_digest: early.weights["const0"][0:1].copy()}
    seen, move = [], files.move

    def look(bundle):
        try:
            seen.append((bundle.manifest.weights_digest, bundle.weights["const0"][0:1].copy()))
        except IntegrityError as error:
            assert "replaced" in str(error)

    def watched(*paths):
        move(*paths)
        for bundle in (early, Bundle.open(dest)):
            look(bundle)

    monkeypatch.setattr(files, "move", watched)
    convert_directly(bundles / "other.mlir", dest, store=store, overwrite=True, no_validate=True)
    new = Bundle.open(dest)
    rows[new.manifest.weights_digest] = new.weights["const0"].read()[0:1]
    assert len({row.tobytes() for row in rows.values()}) == 2
    assert {digest for digest, _ in seen} == rows.keys()
    assert all(row.tobytes() == rows[digest].tobytes() for digest, row in seen)
    for old in (early, unused):
        for read in (lambda w: w[0:1], lambda w: w.read(), lambda w: w.checksum()):
            with pytest.raises(IntegrityError, match="was replaced"):
                read(old.weights["const0"])
