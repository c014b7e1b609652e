import json
import re
import sys

import distributed
import psutil
import pytest
from prefect import get_client

from hloflow.flows import Options, convert
from hloflow.spec.errors import DoesNotFitError, InputError, ValidationError
from hloflow.storage.bundle.reader import Bundle
from tests.pipeline import tree
from tests.stack import Stack

pytestmark = pytest.mark.xdist_group("flows")


def test_flow_on_dask_makes_the_same_bundle_as_the_plain_steps(
    cluster, client, llama, llama_bundle, tmp_path
):
    with distributed.get_task_stream(client) as ran:
        options = Options(seq_len=16, scheduler=cluster)
        summary = convert(str(llama), str(tmp_path / "b"), options)
    where = {task["key"].rpartition("-")[0]: task["worker"] for task in ran.data}
    assert where["read"] == where["plan"] == where["reference"]  # PyTorch is imported once.
    assert (summary.validation.status, summary.bytes_streamed) == ("passed", summary.weight_bytes)
    assert summary.seconds.keys() == {"read", "stream", "compile", "reference", "validate"}
    assert tree(tmp_path / "b", "programs", "weights") == tree(llama_bundle, "programs", "weights")
    with get_client(sync_client=True) as api:
        assert api.read_flow_runs()


def test_failures_on_workers_come_back_as_our_errors_and_leave_nothing(cluster, example, tmp_path):
    options = {"scheduler": cluster}
    (tmp_path / "junk").write_text("junk")
    with pytest.raises(InputError, match="junk"):
        convert(str(tmp_path / "junk"), str(tmp_path / "b"), options)
    with pytest.raises(DoesNotFitError, match="--memory-limit"):
        convert(str(example), str(tmp_path / "b"), {**options, "memory_limit": "250MB"})
    (tmp_path / "nan").write_text(example.read_text().replace("stablehlo.tanh", "stablehlo.log"))
    with pytest.raises(ValidationError):
        convert(str(tmp_path / "nan"), str(tmp_path / "b"), options)
    assert not (tmp_path / "b").exists()


def test_command_with_nothing_configured_stays_on_loopback_is_quiet_and_ends_all(
    start, example, tmp_path, hloflow
):
    running = start(example, tmp_path / "b")
    running.until((tmp_path / "b").exists)
    family = [psutil.Process(running.process.pid), *running.family()]
    sockets = [
        each for process in family if process.is_running() for each in process.net_connections()
    ]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    workers = sum("spawn_main" in str(each.cmdline()) for each in family if each.is_running())
    assert running.wait() == 0, running.err
    assert workers == hloflow("plan", example, "--json").json["memory"]["workers"] == 1
    assert not running.survivors()
    steps = [
        re.fullmatch(r"(read|stream|compile|reference|validate): .*", line)
        for line in running.err.splitlines()
        if not line.startswith(("start: ", "working: "))  # Only a slow machine shows these.
    ]
    assert all(steps) and len({step[1] for step in steps}) == 5, running.err
    assert "cpu: run and passed" in running.out and "Next: hloflow inspect" in running.out

    again = start(example, tmp_path / "b", "--json")
    assert again.wait() == 0 and not again.seen
    assert (json.loads(again.out)["compiled"], json.loads(again.out)["bytes_streamed"]) == (0, 0)


SCRIPT = """
import sys
from hloflow.flows import convert, validate
print(convert(*sys.argv[1:]).stages, validate.with_options(name="again")(sys.argv[2])[0].status)
"""


@pytest.mark.slow
def test_plain_script_with_nothing_configured_gets_our_server_and_not_prefects(example, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "tmp").mkdir()
    # With no time to start, Prefect's own server fails as it does on a busy machine.
    busy = {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "0", "TMPDIR": f"{tmp_path}/tmp"}
    done = Stack(tmp_path, **busy).run(sys.executable, "script.py", example, "b")
    assert done.stdout.split() == ["3", "passed"] and "Traceback" not in done.stderr, done.stderr
    Bundle.open(tmp_path / "b").verify()
    assert not list(tmp_path.glob("prefect/*.db")) and not list(tmp_path.glob("tmp/hloflow*"))
