"""Two validations never have the same card at once."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hloflow.runtime.targets import cards
from hloflow.tasks.base.process import child


class WaitedError(Exception):
    pass


def refuse_to_wait():
    raise WaitedError


@pytest.fixture(autouse=True)
def private_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "_FOLDER", tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [("", "", True), ("", "1", True), ("1", "", True), ("0,1", "2,1", True), ("0,1", "2", False)],
)
def test_process_waits_only_for_a_card_that_it_sees(first, second, waits, monkeypatch):
    def can_reserve():
        try:
            with cards.reserved(refuse_to_wait):
                return True
        except WaitedError:
            return False

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
    with cards.reserved(refuse_to_wait):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", second)
        assert can_reserve() != waits
    assert can_reserve()


def test_child_that_sees_the_accelerators_starts_only_once_they_are_free():
    with ThreadPoolExecutor(1) as pool, cards.reserved(refuse_to_wait):
        started = pool.submit(child.call, time.time, doing="validating", accelerators=True)
        for _ in range(3):  # Others don't wait, and take longer than it would have.
            child.stop_idle()
            last = child.call(time.time, doing="compiling")
    assert started.result() > last
