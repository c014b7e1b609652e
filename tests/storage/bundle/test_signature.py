import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519

from hloflow.runtime import load, xla
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.storage.bundle import signature
from hloflow.storage.bundle.reader import Bundle, record_of
from hloflow.storage.fs import files
from tests.pipeline import convert_directly, reseal
from tests.series import make_keys

INPUT = {"arg0": np.ones((2, 16), "float32")}


@pytest.fixture
def signed(signed_original, tmp_path):
    return Path(shutil.copytree(signed_original, tmp_path / "moved"))


def stock(verb, bundle, *words):
    words = [verb, "key", bundle, "--signature", bundle / "model.sig", *words]
    command = [sys.executable, "-m", "model_signing", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True).returncode


def test_stock_tool_accepts_ours_until_a_byte_changes(signed, keys):
    assert stock("verify", signed, "--public_key", keys["ours"].public) == 0
    change_a_byte(signed, keys)
    assert stock("verify", signed, "--public_key", keys["ours"].public) != 0


@pytest.mark.slow
def test_stock_tools_signature_is_accepted_and_never_deleted(signed, keys, example):
    (signed / "model.sig").unlink()
    assert stock("sign", signed, "--private_key", keys["theirs"].private) == 0
    assert load(signed, key=keys["theirs"].public)(**INPUT)
    convert_directly(example, signed, overwrite=True)  # It is up to date.
    convert_directly(example, signed, overwrite=True, stages=1)
    assert (signed / "model.sig").exists()


def test_files_of_a_repository_are_passed_over_as_the_stock_tool_does(signed, keys, hloflow):
    (signed / ".git").mkdir()
    for name in (".gitattributes", ".gitignore", ".git/HEAD"):
        (signed / name).write_text("*.safetensors filter=lfs")
    assert stock("verify", signed, "--public_key", keys["ours"].public) == 0
    for verb in ("verify", "validate"):
        assert hloflow(verb, signed, "--key", keys["ours"].public).code == 0
    (signed / "weights/.gitattributes").touch()
    assert hloflow("verify", signed, "--key", keys["ours"].public).code == 3


def change_a_byte(bundle, keys):
    shard = next((bundle / "weights").glob("*.safetensors"))
    shard.write_bytes((data := shard.read_bytes())[:-1] + bytes([data[-1] ^ 1]))


def swap_an_executable(bundle, keys):
    """With the manifest made to match, as a forger would."""
    opened = Bundle.open(bundle)
    path = opened.manifest.executables[0].path
    (bundle / path).write_bytes(b"other machine code")
    reseal(opened, files=opened.manifest.files | {path: record_of(files.stat(str(bundle / path)))})
    Bundle.open(bundle).verify()


def sign_with_another_key(bundle, keys):
    theirs = signature.sign(
        str(bundle), Bundle.open(bundle).manifest, str(keys["theirs"].private), {}
    )
    (bundle / "model.sig").write_bytes(theirs)


def claim_our_key(bundle, keys):
    ours = (bundle / "model.sig").read_text()
    sign_with_another_key(bundle, keys)
    theirs = (bundle / "model.sig").read_text()
    hints = (text.partition('"hint"')[2].split('"')[1] for text in (theirs, ours))
    (bundle / "model.sig").write_text(theirs.replace(*hints))


@pytest.mark.parametrize(
    ("tamper", "said"),
    [
        (change_a_byte, r"safetensors has changed"),
        (swap_an_executable, r"manifest\.json has changed"),
        (lambda b, _: (b / "run.py").write_text(""), r"run\.py was added"),
        (lambda b, _: (b / "weights/more.safetensors").write_text(""), "was added"),
        (lambda b, _: (b / "weights/more").symlink_to(b.parent), "was added"),
        (lambda b, _: (b / "reports/report.html").unlink(), "is missing"),
        (sign_with_another_key, "another key signed it"),
        (claim_our_key, "isn't valid"),
        (lambda b, _: (b / "model.sig").write_text("{}"), "isn't valid"),
        (lambda b, _: (b / "model.sig").unlink(), r"has no model\.sig"),
    ],
)
def test_tampering_is_refused_before_any_executable_loads(
    signed, keys, hloflow, monkeypatch, tamper, said
):
    key = keys["ours"].public
    assert load(signed, key=key)(**INPUT) and hloflow("verify", signed, "--key", key).code == 0
    tamper(signed, keys)
    monkeypatch.setattr(xla, "load_executable", lambda *_: pytest.fail("it was loaded"))
    with pytest.raises(IntegrityError, match=said):
        load(signed, key=key)
    for words in (["verify"], ["validate"], ["run", "--out", signed.parent / "o.npz"]):
        assert hloflow(*words, signed, "--key", key).code == 3


def test_job_never_signs_what_it_finds_at_dest(signed, keys, example):
    ours = keys["ours"]
    assert convert_directly(example, signed, sign=ours.private).up_to_date
    swap_an_executable(signed, keys)
    with pytest.raises(InputError, match="didn't sign"):
        convert_directly(example, signed, sign=ours.private)
    convert_directly(example, signed, sign=ours.private, overwrite=True)
    assert load(signed, key=ours.public)(**INPUT)
    convert_directly(example, signed, stages=1, overwrite=True)
    assert not (signed / "model.sig").exists()


def test_file_that_changed_after_validation_is_not_signed(signed, keys):
    change_a_byte(signed, keys)
    with pytest.raises(IntegrityError, match="changed before it was signed"):
        signature.sign(str(signed), Bundle.open(signed).manifest, str(keys["ours"].private), {})


def test_bundle_in_a_bucket_is_signed_and_checked_there(example, keys, s3):
    convert_directly(example, dest := f"{s3.url}/b", sign=keys["ours"].private)
    assert load(dest, key=keys["ours"].public)(**INPUT)
    files.write_bytes(f"{dest}/extra", b"x")
    with pytest.raises(IntegrityError, match="extra was added"):
        load(dest, key=keys["ours"].public)


def test_key_that_cannot_serve_is_refused_before_any_work(
    example, signed, keys, hloflow, tmp_path, monkeypatch
):
    edwards = make_keys(tmp_path / "ed", ed25519.Ed25519PrivateKey.generate())
    locked = make_keys(tmp_path / "locked", password=b"open sesame")
    for key, said in [
        (edwards.private, "P-256"),
        (keys["ours"].public, "isn't a private key"),
        (tmp_path / "absent", "isn't a file"),
        (locked.private, "HLOFLOW_KEY_PASSWORD"),
    ]:
        refused = hloflow("convert", example, tmp_path / "b", "--sign", key)
        assert refused.code == 2 and said in refused.err and not (tmp_path / "b").exists()
    for key in (keys["ours"].private, ""):
        assert hloflow("verify", signed, "--key", key).code == 2
    monkeypatch.setenv("HLOFLOW_KEY_PASSWORD", "open sesame")
    assert signature.signer(str(locked.private))
