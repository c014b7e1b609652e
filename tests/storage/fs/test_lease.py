import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hloflow.spec.errors import StorageError
from hloflow.storage.fs import files, lease
from tests.pipeline import convert_directly

ENDED = json.dumps({"token": "t", "released": True}).encode()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_file_system_without_flock_gets_a_lease(number, example, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(lease.fcntl, "flock", flock)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    dest = tmp_path / "b"
    with (
        lease.exclusive(f"{dest}/.hloflow/lock", "b"),
        pytest.raises(StorageError, match="another"),
    ):
        convert_directly(example, dest)
    assert convert_directly(example, dest).validation.status == "passed"
    assert not (dest / ".hloflow").exists()


@pytest.mark.parametrize("left", [[], ["lock"], ["lock", "lock.next"]])
def test_job_that_stalls_after_looking_does_not_get_the_lease_too(left, s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    url, looked, taken, fetch = f"{s3.url}/lock", threading.Event(), threading.Event(), files.fetch
    for name in left:
        files.write_bytes(f"{s3.url}/{name}", ENDED)

    def stalling(url):
        found = fetch(url)
        if not looked.is_set():
            looked.set()
            assert taken.wait(30)
        return found

    def slow_job():
        with lease.exclusive(url, "out"):
            pass

    monkeypatch.setattr(files, "fetch", stalling)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(slow_job)
        assert looked.wait(30)
        with lease.exclusive(url, "out") as confirm:
            taken.set()
            with pytest.raises(StorageError, match="another job"):
                slow.result()
            confirm()
    assert not files.list_files(s3.url)
