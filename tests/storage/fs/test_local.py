import ctypes
import errno
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from hloflow.spec.errors import StorageError
from hloflow.storage.fs import files, local

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="writeback is steered on Linux")

BLOCKS = [np.random.default_rng(seed).bytes(5000) for seed in range(20)]


@pytest.fixture(autouse=True)
def every_file_is_long(monkeypatch):
    monkeypatch.setattr(local, "_WRITEBACK_BYTES", 8192)
    monkeypatch.setattr(local, "_KEPT_BYTES", 16384)


def write(path):
    with files.create(str(path)) as writer:
        for block in BLOCKS:
            writer.write(block)


def failing_with(number):
    def sync_file_range(*_):
        ctypes.set_errno(number)
        return -1

    return SimpleNamespace(sync_file_range=sync_file_range)


def test_file_whose_pages_were_given_back_is_whole(tmp_path):
    write(tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == b"".join(BLOCKS)


def test_failed_writeback_is_an_error_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_LIBC", failing_with(errno.EIO))
    with pytest.raises(StorageError, match="Input/output error"):
        write(tmp_path / "f")
    assert not list(tmp_path.iterdir())


def test_writeback_that_fails_after_closing_is_an_error_too(tmp_path, monkeypatch):
    write(tmp_path / "f")
    monkeypatch.setattr(local, "_LIBC", failing_with(errno.EIO))
    with pytest.raises(StorageError, match="Input/output error"):
        files.release(str(tmp_path / "f"))


def test_file_system_that_cannot_steer_writeback_still_gets_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_LIBC", failing_with(errno.ENOSYS))
    write(tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == b"".join(BLOCKS)
