import re
import threading

import pytest

from hloflow.cli import display
from hloflow.spec.timeline import News, Timeline
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.process import progress
from tests.pipeline import convert_directly


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def played(script, seconds, capsys, quiet=False):
    """Each line that the log gets, with its second. `script` has the news of each second."""
    clock, lines = Clock(), []
    log = display.Lines(quiet, clock)
    for second in range(seconds):
        for news in script.get(second, ()):
            log.hear(news)
        log.tick()
        lines += [(second, line) for line in capsys.readouterr().err.splitlines()]
        clock.now += 1
    return lines


def test_silent_step_and_the_time_after_it_get_a_line_every_eight_seconds(capsys):
    script = {
        0: [News("read")],
        3: [News("read", doing="tracing prefill")],
        12: [News("read", doing="tracing\x1b decode")],
        20: [News("read", finished=True)],
        21: [News("read", finished=True)],
        30: [News("read", doing="cutting it again")],
    }
    assert played(script, 40, capsys) == [
        (0, "read: started"),
        (8, "read: tracing prefill, 8 s so far"),
        (16, "read: tracing\\x1b decode, 16 s so far"),
        (20, "read: done in 20.0 s"),
        (28, "working: 28 s so far"),
        (36, "working: cutting it again, 36 s so far"),
    ]


def test_busy_step_is_no_flood_and_hides_no_silent_one(capsys):
    script = {second: [News("stream", 1)] * 50 for second in range(1, 20)}
    script[0] = [News("stream", total=1000, unit="bytes"), News("stream"), News("reference")]
    lines = played(script, 20, capsys)
    assert [at for at, line in lines if line.startswith("stream")] == [0, 5, 10, 15]
    assert [at for at, line in lines if line.startswith("reference")] == [0, 8, 16]


@pytest.mark.parametrize("quiet", [False, True])
def test_minor_step_is_shown_only_if_it_lasts(quiet, capsys):
    start = [News("verify", total=4, unit="files", minor=not quiet), News("verify", 1)]
    assert played({0: start, 6: [News("verify", 3)]}, 7, capsys, quiet) == []
    assert played({0: start, 9: [News("verify", 3)]}, 10, capsys, quiet) == [
        (8, "verify: 1 of 4 files, 24 s left"),
        (9, "verify: 4 of 4 files, done in 9.0 s"),
    ]


def test_terminal_has_a_bar_for_a_minor_step_only_while_it_lasts():
    clock = Clock()
    bars = display.Bars(False, clock)

    def names_after(seconds, *heard):
        for news in heard:
            bars.hear(news)
        clock.now += seconds
        return [name for name, _ in bars.rows()]

    assert names_after(1, News("start", minor=True)) == []
    assert names_after(2) == ["start"]
    assert names_after(5, News("start", finished=True), News("read")) == ["read"]
    assert names_after(1, News("read", finished=True)) == ["read"]
    assert names_after(2) == ["read", "working"]


def test_step_that_is_done_again_counts_afresh_and_minor_ones_are_not_timed():
    timeline = Timeline()
    for news in [News("validate", total=2), News("validate", 2), News("compare", minor=True)]:
        timeline.note(news)
    assert list(timeline.seconds) == ["validate"]
    timeline.note(News("validate", total=5))
    assert (timeline["validate"].done, timeline["validate"].ended) == (0, None)


@pytest.mark.parametrize(
    ("name", "slow", "line"),
    [
        ("verify", "_verify", r"verify: 0 B of [\d.]+ KiB"),
        ("validate", "verify_for_validation", "validate: checking the files"),
    ],
)
def test_command_that_reports_nothing_itself_is_heard_while_it_waits(
    name, slow, line, llama_bundle, hloflow, monkeypatch
):
    heard, original, show = threading.Event(), getattr(Bundle, slow), display.Lines._print

    def print_and_tell(self, step, tally):
        show(self, step, tally)
        if step == name:
            heard.set()

    monkeypatch.setattr(display, "SILENT_SECONDS", 0.01)
    monkeypatch.setattr(display.Lines, "_print", print_and_tell)
    monkeypatch.setattr(Bundle, slow, lambda *given: heard.wait(60) and original(*given))
    outcome = hloflow(name, llama_bundle, "--json")
    assert outcome.json["status"] == "passed" and re.search(line, outcome.err)


def test_conversion_says_what_each_step_is_doing(llama, tmp_path, empty_cache):
    heard = []
    with progress.listening(heard.append):
        convert_directly(llama, tmp_path / "b", seq_len=4, forward_only=True)
    assert {
        ("read", "tracing forward"),
        ("read", "cutting forward into stages"),
        *((step, f"at model.layers.{n}") for step in ("reference", "validate") for n in range(3)),
    } <= {(news.step, news.doing) for news in heard}
    hashed = sum(news.advance for news in heard if news.step.startswith("digest"))
    assert hashed == sum(path.stat().st_size for path in llama.iterdir())
