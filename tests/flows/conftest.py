import contextlib
import contextvars
import os
import signal
import subprocess
import time

import distributed
import numpy as np
import psutil
import pytest
from prefect.settings import get_current_settings
from safetensors.numpy import save_file

from hloflow.flows.cluster.start import _running, how_to_connect, scheduler
from hloflow.flows.server import prefect_server
from hloflow.spec.options import Options
from tests.flows.shards import LAYERS, SHARD_BYTES, WIDTH, module
from tests.pipeline import convert_directly, tree


@pytest.fixture(scope="package")
def server():
    """One Prefect server for all these tests: the variables that lead another process to it."""
    with prefect_server() as started:
        started.wait()
        variables = get_current_settings().to_environment_variables(exclude_unset=True)
        yield {name: value for name, value in variables.items() if name.startswith("PREFECT_API_")}


@pytest.fixture(scope="package")
def shared_cluster(server):
    """One Dask cluster for all these tests. It starts in a context that no test runs in."""
    context, running = contextvars.copy_context(), contextlib.ExitStack()
    context.run(running.enter_context, scheduler(Options(workers=2)))
    yield context[_running]
    context.run(running.close)


@pytest.fixture
def cluster(shared_cluster):
    """Its address. For this test alone, a flow that names no scheduler runs on it too."""
    token = _running.set(shared_cluster)
    yield shared_cluster.scheduler_address
    _running.reset(token)


@pytest.fixture
def client(cluster):
    with distributed.Client(*how_to_connect(cluster).values(), set_as_default=False) as connected:
        connected.wait_for_workers(2, timeout=120)  # On a busy machine one may be starting again.
        yield connected


@pytest.fixture(scope="package")
def job(tmp_path_factory):
    """A source of twelve shards, its arguments, and the bytes of an undisturbed run."""
    folder, rng = tmp_path_factory.mktemp("job"), np.random.default_rng(0)
    (folder / "m.mlir").write_text(module(LAYERS, WIDTH, WIDTH))
    weights = {f"w{n}": rng.standard_normal((WIDTH, WIDTH), "float32") / 45 for n in range(LAYERS)}
    save_file(weights, folder / "w.safetensors")
    options = {"checkpoint": folder / "w.safetensors", "shard_size": SHARD_BYTES}
    convert_directly(folder / "m.mlir", folder / "calm", **options)
    flags = ["--checkpoint", options["checkpoint"], "--shard-size", SHARD_BYTES, "--json"]
    return folder / "m.mlir", flags, options, tree(folder / "calm", "programs", "weights")


class Running:
    """`hloflow convert` in a process group of its own, with its own cluster."""

    def __init__(self, words, folder, environment):
        self._out, self._err = folder / "stdout", folder / "stderr"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, words)),
                stdout=out,
                stderr=err,
                env=os.environ | environment,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )
        self.seen = set()

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def family(self):
        with contextlib.suppress(psutil.Error):
            self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.seen

    def until(self, condition):
        deadline = time.monotonic() + 600
        while not (found := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.err
            time.sleep(0.005)
        self.family()
        return found

    def wait(self):
        deadline = time.monotonic() + 600
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.err
            self.family()
            time.sleep(0.1)
        return self.process.returncode

    def survivors(self):
        _, alive = psutil.wait_procs(list(self.seen), timeout=10)
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]

    def kill_everything(self):
        family = list(self.family())
        self.process.kill()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


@pytest.fixture
def start(command, tmp_path_factory):
    started = []

    def run(*words, prefix=(), **environment):
        folder = tmp_path_factory.mktemp("run")
        started.append(Running([*prefix, *command, "convert", *words], folder, environment))
        return started[-1]

    yield run
    for running in started:
        running.kill_everything()
