"""Folders of bundles, made by copying one, and keys to sign them with."""

from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from hloflow.spec.manifest import Quality, RunRecord
from hloflow.spec.series import step_in
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.operations.series.listing import entries_in

everywhere = pytest.mark.parametrize("shelf", ["folder", "s3"], indirect=True)


def quality(loss, tokens=100):
    return Quality(perplexity=2.718281828**loss, loss=loss, tokens=tokens, window=8, text="t")


class Shelf:
    def __init__(self, root, template):
        self.root, self._template = root, Bundle.open(template)

    def __truediv__(self, name):
        return f"{self.root}/{name}"

    def add(self, name, loss=None, labels=None, run=(), **changes):
        name = f"checkpoint-{name}" if isinstance(name, int) else name
        manifest, now = self._template.manifest, datetime.now(UTC)
        ran = RunRecord(
            source=f"/runs/{name}", step=step_in(name), finished=now, labels=labels or {}
        )
        for path in manifest.files:
            files.write_bytes(self / f"{name}/{path}", self._template.read(path))
        changed = manifest.replace(
            run=ran.replace(**dict(run)), quality=loss and quality(loss), **changes
        )
        files.write_bytes(self / f"{name}/manifest.json", changed.encode())
        return self / name

    def names(self):
        return [entry.name for entry in entries_in(self.root)]

    def at(self, name):
        return Bundle.open(self / name).root.rpartition("/")[2]


@contextmanager
def dying_at(count, url):
    """The storage stops for good before its `count`th change, as it does for a killed process."""
    backend, left = type(files.backend(url)), [count]

    def mortal(method):
        def change(*given, **named):
            left[0] -= 1
            if left[0] < 0:
                raise KeyboardInterrupt
            return method(*given, **named)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("remove", "write_if_absent", "move"):
            patch.setattr(backend, name, mortal(getattr(backend, name)))
        yield


def make_keys(stem, key=None, password=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    locked = pem.BestAvailableEncryption(password) if password else pem.NoEncryption()
    pair = SimpleNamespace(private=stem.with_suffix(".pem"), public=stem.with_suffix(".pub"))
    pair.private.write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, locked))
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    pair.public.write_bytes(public)
    return pair
