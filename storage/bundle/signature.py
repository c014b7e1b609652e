"""`model.sig`: a bundle's signature in the format of OpenSSF's model-signing, made offline.

The library signs and checks. Our part is to give it the files' digests, since it reads only local
folders, on one machine. Its command checks only SHA-256, so a manifest's own digests won't do.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import blake3

from hloflow.spec.errors import InputError, IntegrityError, missing_extra, some
from hloflow.spec.manifest import MANIFEST, FileRecord, Manifest
from hloflow.storage.bundle.folder import STATE, BundleFolder, decode_manifest, inside, owned
from hloflow.storage.fs import files

SIGNATURE = "model.sig"
PASSWORD_VARIABLE = "HLOFLOW_KEY_PASSWORD"

_SUBJECT = "hloflow bundle"
GIT_NAMES = (".git", ".gitattributes", ".github", ".gitignore")
"""What a repository adds at the top of a bundle. The stock tool passes over these too."""
_HASHERS: dict[str, Callable[[], Any]] = {
    "blake3": blake3.blake3,
    "sha256": hashlib.sha256,
    "blake2b": hashlib.blake2b,
}
_MAKE_KEYS = (
    "Make a pair with: openssl ecparam -name prime256v1 -genkey -noout -out key.pem",
    "and: openssl ec -in key.pem -pubout -out key.pub",
)


@contextmanager
def _key_file(key: str, kind: str) -> Iterator[Path]:
    path = Path(files.absolute(key))
    if files.is_remote(key) or not path.is_file():
        raise InputError(f"the {kind} key {key} isn't a file on this machine", "Check the path.")
    try:
        with files.explained("read", key):
            yield path
    except ImportError:
        raise missing_extra("sign", "A signature") from None
    except (ValueError, TypeError, AttributeError) as error:
        if "password" in str(error).lower():
            fix = f"Set {PASSWORD_VARIABLE} to its password, or unset that if it has none."
            raise InputError(f"the {kind} key {key} can't be opened: {error}", fix) from None
        cause = f"{key} isn't a {kind} key on the curve P-256, P-384 or P-521, in PEM"
        raise InputError(cause, *_MAKE_KEYS) from None


def signer(key: str) -> Any:
    """It refuses a key that can't sign."""
    with _key_file(key, "private") as path:
        from model_signing._signing import sign_ec_key

        return sign_ec_key.Signer(path, os.environ.get(PASSWORD_VARIABLE, "").encode() or None)


def _verifier(key: str) -> Any:
    with _key_file(key, "public") as path:
        from model_signing._signing import sign_ec_key

        return sign_ec_key.Verifier(path)


@dataclass(frozen=True)
class PublicKey:
    """A key that can be sent to a worker, which doesn't have its file."""

    path: str
    pem: bytes

    @classmethod
    def read(cls, path: str) -> PublicKey:
        return cls._of(path, _verifier(path)._public_key)

    @classmethod
    def of_private(cls, path: str) -> PublicKey:
        return cls._of(path, signer(path)._private_key.public_key())

    @classmethod
    def _of(cls, path: str, key: Any) -> PublicKey:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        return cls(path, key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))

    def verifier(self) -> Any:
        with tempfile.NamedTemporaryFile(buffering=0) as copy:
            copy.write(self.pem)
            return _verifier(copy.name)


def sha256_of(root: str, records: Mapping[str, FileRecord]) -> dict[str, bytes]:
    """Take the digests for a signature, of files that are still the ones that were validated."""
    found = {}
    for path, record in records.items():
        wanted, known = hashlib.sha256(), blake3.blake3()
        for chunk in files.read_chunks(files.join(root, path), 0, record.size):
            wanted.update(chunk)
            known.update(chunk)
        if known.hexdigest() != record.digest:
            cause = f"{files.join(root, path)} changed before it was signed"
            raise IntegrityError(cause, "Find what else writes there.", damaged=[path])
        found[path] = wanted.digest()
    return found


def sign(root: str, manifest: Manifest, key: str, taken: Mapping[str, bytes]) -> bytes:
    """Over the manifest and its files. Only those whose digests aren't `taken` yet are read."""
    signing_key = signer(key)
    from model_signing import manifest as listing
    from model_signing._hashing.hashing import Digest
    from model_signing._signing.signing import Payload

    kind = {"method": "files", "hash_type": "sha256", "allow_symlinks": False}
    scheme = listing.SerializationType.from_args({**kind, "ignore_paths": [STATE, SIGNATURE]})
    rest = sha256_of(root, {path: r for path, r in manifest.files.items() if path not in taken})
    listed = {**taken, **rest, MANIFEST: hashlib.sha256(manifest.encode()).digest()}
    items = [scheme.new_item(path, Digest("sha256", digest)) for path, digest in listed.items()]
    signature = signing_key.sign(Payload(listing.Manifest(_SUBJECT, items, scheme)))
    with tempfile.TemporaryDirectory() as folder:
        signature.write(path := Path(folder, SIGNATURE))
        return path.read_bytes()


def is_ours(root: str) -> bool:
    """Whether the bundle has a signature that hloflow wrote. Users may sign it themselves too."""
    with suppress(ValueError, LookupError, TypeError):
        envelope = json.loads(files.fetch(files.join(root, SIGNATURE)) or b"")["dsseEnvelope"]
        subjects = json.loads(base64.b64decode(envelope["payload"]))["subject"]
        return bool(subjects[0]["name"] == _SUBJECT)
    return False


def _refusal(bundle: BundleFolder, key: str, cause: str, *damaged: str) -> IntegrityError:
    return IntegrityError(
        f"{bundle.root} isn't signed by the key {key}: {cause}",
        "Don't load it. Check the key, or convert its source again with --sign and --overwrite.",
        damaged=list(damaged or [SIGNATURE]),
        cause=cause,
    )


def _signed(bundle: BundleFolder, key: str, verifier: Any) -> dict[str, Any]:
    """By path, the digests that the key signed. They cover the manifest that we hold."""
    from model_signing._signing.sign_sigstore_pb import Signature

    if (data := files.fetch(inside(bundle.root, SIGNATURE))) is None:
        raise _refusal(bundle, key, f"it has no {SIGNATURE}")
    try:
        with tempfile.NamedTemporaryFile(buffering=0) as copy:
            copy.write(data)
            listed = verifier.verify(Signature.read(Path(copy.name)))
    except Exception as error:  # A signature that fails in any way covers nothing.
        another = "Key mismatch" in str(error)
        cause = "another key signed it" if another else f"its {SIGNATURE} isn't valid"
        raise _refusal(bundle, key, cause) from None
    signed = {each.identifier: each.digest for each in listed.resource_descriptors()}
    if listed.serialization_type["method"] != "files" or MANIFEST not in signed:
        raise _refusal(bundle, key, f"its {SIGNATURE} doesn't list whole files and {MANIFEST}")
    data, expected = files.read_bytes(inside(bundle.root, MANIFEST)), signed[MANIFEST]
    hasher = _HASHERS[expected.algorithm]()
    hasher.update(data)
    if hasher.digest() != expected.digest_value or (
        decode_manifest(data, files.join(bundle.root, MANIFEST)) != bundle.manifest
    ):
        raise _refusal(bundle, key, f"{MANIFEST} has changed since it was signed", MANIFEST)
    return signed


def is_signed_with(bundle: BundleFolder, private_key: str) -> bool:
    """Whether that key's signature covers the manifest. No other file is read."""
    return _is_signed(bundle, PublicKey.of_private(private_key))


def _is_signed(bundle: BundleFolder, key: PublicKey) -> bool:
    with suppress(IntegrityError):
        return bool(_signed(bundle, key.path, key.verifier()))
    return False


def require_signed(bundle: BundleFolder, key: str, advance: Callable[[int], None]) -> None:
    """Read every file, and raise unless the folder holds just what the key signed."""
    _require_signed(bundle, key, _verifier(key), advance)


def require_signed_by_one(bundle: BundleFolder, keys: Sequence[PublicKey]) -> None:
    """`require_signed`, for whichever of these keys signed it."""
    key = next((each for each in keys if _is_signed(bundle, each)), keys[0])
    _require_signed(bundle, key.path, key.verifier(), lambda _: None)


def _require_signed(
    bundle: BundleFolder, key: str, verifier: Any, advance: Callable[[int], None]
) -> None:
    with bundle.reading(SIGNATURE):
        faults = _faults(bundle, _signed(bundle, key, verifier), advance)
        if faults:
            listed = some(f"{path} {cause}" for path, cause in faults.items())
            raise _refusal(bundle, key, listed, *faults)


def _faults(
    bundle: BundleFolder, signed: Mapping[str, Any], advance: Callable[[int], None]
) -> dict[str, str]:
    present = files.list_files(bundle.root)

    def fault(path: str) -> str | None:
        if path not in signed:
            return "was added"
        if path not in present:
            return "is missing"
        hasher = _HASHERS[signed[path].algorithm]()
        chunks = files.read_chunks(inside(bundle.root, path), 0, present[path].size)
        for chunk in bundle.signed_blocks.learning(path, chunks):
            hasher.update(chunk)
            advance(len(chunk))
        return None if hasher.digest() == signed[path].digest_value else "has changed"

    links = owned(bundle.root, bundle.manifest).foreign()  # A listing has no links to folders.
    passed_over = (STATE, SIGNATURE, *GIT_NAMES)
    own = (path for path in (*present, *links) if PurePosixPath(path).parts[0] not in passed_over)
    paths = sorted({*own, *signed, *bundle.manifest.files} - {MANIFEST})
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        found = zip(paths, pool.map(fault, paths), strict=True)
        return {path: cause for path, cause in found if cause}
