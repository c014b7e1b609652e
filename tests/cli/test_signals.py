"""The command's first moments, and how its child processes end."""

import os
import signal
import subprocess
import sys
from importlib import metadata

import psutil
import pytest

INTERRUPTED_IN_AN_IMPORT = """
import signal, sys
sys.addaudithook(
    lambda event, about: event == "import" and about[0] == "typer" and signal.raise_signal({number})
)
signal.signal(signal.SIGINT, signal.default_int_handler)
from hloflow.cli.main import main
sys.exit(main(["targets"]))
"""

TERMINATED_INSIDE_A_LIBRARY = """
import signal, sys
from prefect.utilities.engine import capture_sigterm
from hloflow.cli import commands
from hloflow.cli.main import main

def as_in_a_flow(words):
    with capture_sigterm():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as stop:  # As pydantic does, while it serialises a task's context.
            raise ValueError(repr(stop)) from None

commands._dispatch = as_in_a_flow
sys.exit(main(["targets"]))
"""

HOLDING = """
import tempfile, time
def hold():
    with tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile():
        with open("ready", "w"):
            time.sleep(600)
"""
CALLING = """
import signal, holding
from hloflow.tasks.base.process import child
signal.signal(signal.SIGINT, signal.default_int_handler)
child.call(holding.hold, doing="holding")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_the_first_imports_is_one_line(number):
    script = INTERRUPTED_IN_AN_IMPORT.format(number=int(number))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (128 + number, "")
    assert done.stderr == "error: interrupted; the same command resumes from here\n"


def test_sigterm_that_prefect_takes_and_a_library_disguises_is_still_one_line():
    script = TERMINATED_INSIDE_A_LIBRARY
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr == "error: interrupted; the same command resumes from here\n"
    assert done.returncode == 143


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGKILL)],
    ids=["ctrl-c", "group terminated", "parent killed"],
)
def test_child_that_is_stopped_midway_leaves_no_temporary_files(send, number, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (tmp_path / "holding.py").write_text(HOLDING)
    os.mkfifo(tmp_path / "ready")
    parent = psutil.Popen(
        [sys.executable, "-c", CALLING],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        start_new_session=True,
    )
    with open(tmp_path / "ready") as ready:
        assert len(list(temporary.iterdir())) == 2
        send(parent.pid, number)
        ready.read()  # It ends when the child does.
    parent.wait()
    assert list(temporary.iterdir()) == []


def test_version_needs_only_the_runtimes_dependencies():
    absent = ("prefect", "dask", "distributed", "httpx", "torch", "huggingface_hub", "safetensors")
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from hloflow.cli.main import main; sys.exit(main(['--version']))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    found = dict(line.split() for line in printed.splitlines())
    assert all(found[name] == metadata.version(name) for name in ("hloflow", "jax", "jaxlib"))
