"""Which device runs a bundle, and what is said when none can. Stand-ins play JAX's devices."""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import pytest

from hloflow.ir import jax_internals
from hloflow.runtime import hosting, xla
from hloflow.runtime.targets import target as targets
from hloflow.runtime.targets.target import find_target
from hloflow.runtime.xla import devices
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.spec.sizes import GIB
from hloflow.storage.bundle.reader import Bundle
from tests.pipeline import convert_directly, reseal

WITH_A_DRIVER = """
import os, pathlib, sys
from hloflow.runtime.targets import target
exists, target._DEV = os.path.exists, pathlib.Path(sys.argv[2])
os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)
from hloflow.runtime import load
print(load(sys.argv[1]).target)
try:
    load(sys.argv[1], target="cuda:h100")
except Exception as error:
    print(type(error).__name__, error)
"""


@dataclass(frozen=True)
class Gpu:
    device_kind: str
    compute_capability: str
    gibibytes: int
    id: int = 0

    def memory_stats(self):
        return {"bytes_limit": self.gibibytes * GIB}


@pytest.fixture(scope="module")
def bundle(example, tmp_path_factory):
    """It claims to be for an H100, which needs no compiler."""
    made = Bundle.open(convert_directly(example, tmp_path_factory.mktemp("mlp") / "b").dest)
    reseal(made, targets=("cpu", "cuda:h100"))
    return Bundle.open(made.root)


@pytest.fixture
def install(monkeypatch):
    real = jax.local_devices

    def put(gpu):
        found = lambda backend: [gpu] if backend == "cuda" else real(backend=backend)  # noqa: E731
        monkeypatch.setattr(jax, "local_devices", found)

    return put


@pytest.fixture
def warnings(monkeypatch):
    said = []
    record = lambda message, *words: said.append(message % words)  # noqa: E731
    monkeypatch.setattr(logging.getLogger("hloflow"), "warning", record)
    return said


def made_for(bundle, *names, stage_bytes=0):
    stored = bundle.manifest.executables[0]
    memory = stored.memory.model_copy(update={"temporary_bytes": stage_bytes})
    executables = tuple(stored.model_copy(update={"target": n, "memory": memory}) for n in names)
    return bundle.manifest.model_copy(update={"targets": names, "executables": executables})


@pytest.mark.parametrize(
    ("target", "gpu", "taken"),
    [
        ("cuda:a100", Gpu("NVIDIA RTX A1000", "8.6", 8), False),
        ("cuda:a100", Gpu("NVIDIA A800-SXM4-80GB", "8.0", 75), True),
        ("cuda:h100", Gpu("NVIDIA GH200 480GB", "9.0", 90), True),
        ("cuda:l4", Gpu("NVIDIA L40", "8.9", 42), True),
        ("cuda:a10g", Gpu("NVIDIA A100-SXM4-40GB", "8.0", 37), False),
    ],
)
def test_gpu_is_matched_by_compute_capability(target, gpu, taken, install):
    install(gpu)
    assert xla.devices_of(find_target(target)) == [gpu] * taken


def test_fit_is_judged_by_the_memory_that_is_there(bundle, install, warnings):
    install(Gpu("NVIDIA A100-SXM4-40GB", "8.0", 37))
    small, large = (made_for(bundle, "cuda:a100", stage_bytes=n * GIB) for n in (30, 50))
    assert hosting.find_hosting(small, None).target.name == "cuda:a100" and not warnings
    with pytest.raises(DoesNotFitError, match=r"A100-SXM4-40GB.*needs 50\.0 GiB.* 37\.0 GiB"):
        hosting.find_hosting(large, "cuda:a100")
    assert hosting.find_hosting(large, None).target.name == "cpu"
    assert "needs 50.0 GiB" in warnings[0]


def test_of_two_targets_that_a_gpu_runs_the_likelier_is_taken(bundle, install):
    manifest = made_for(bundle, "cuda:h100", "cuda:h200")
    for gpu, name in [
        (Gpu("NVIDIA H200", "9.0", 70), "cuda:h200"),
        (Gpu("NVIDIA GH200 480GB", "9.0", 90), "cuda:h100"),
    ]:
        install(gpu)
        assert hosting.find_hosting(manifest, None).target.name == name


def test_another_gpu_than_the_bundles_is_named(bundle, install, warnings):
    install(Gpu("NVIDIA L4", "8.9", 21))
    assert hosting.find_hosting(bundle.manifest, None).target.name == "cpu"
    assert "NVIDIA L4, of compute capability 8.9 and not 9.0" in warnings[0]
    with pytest.raises(InputError, match="NVIDIA L4"):
        hosting.find_hosting(bundle.manifest, "cuda:h100")


@pytest.mark.skipif(targets.may_have_accelerator(), reason="this machine has a real driver")
def test_driver_that_jax_cannot_use_says_what_to_install_and_prints_no_traceback(bundle, tmp_path):
    (tmp_path / "nvidiactl").touch()
    environment = {**os.environ, "TPU_SKIP_MDS_QUERY": "1"}
    del environment["JAX_PLATFORMS"]
    words = [sys.executable, "-c", WITH_A_DRIVER, bundle.root, tmp_path]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=True)
    chosen, _, refusal = done.stdout.partition("\n")
    assert "Traceback" not in done.stderr
    assert chosen == "cpu" and "runs on the CPU" in done.stderr
    assert refusal.startswith("InputError")
    assert all('pip install "jax[cuda1' in said for said in (done.stderr, refusal))


@pytest.mark.parametrize(
    ("file", "chips", "warned"),
    [("vfio/7", 0, True), ("accel2", 0, True), ("null", 4, True), ("vfio/vfio", 0, False)],
)
def test_tpu_of_any_group_is_never_passed_over_without_a_warning(
    file, chips, warned, bundle, warnings, tmp_path, monkeypatch
):
    (tmp_path / "vfio").mkdir()
    (tmp_path / file).touch()
    monkeypatch.setattr(targets, "_DEV", tmp_path)
    monkeypatch.setattr(jax_internals, "tpu_chips", lambda: chips)
    monkeypatch.setattr(devices, "is_left_out", lambda target: False)  # Tests set JAX_PLATFORMS.
    assert hosting.find_hosting(made_for(bundle, "tpu:v5e"), None).target.name == "cpu"
    assert any("can't run tpu:v5e" in each for each in warnings) == warned


@pytest.mark.parametrize(
    ("packages", "ptxas", "installed", "extra"),
    [
        ({"jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12"}, False, True, "cuda"),
        ({"jax-cuda13-pjrt", "nvidia-cuda-nvcc"}, False, True, "cuda13"),
        ({"jax-cuda13-pjrt"}, True, True, "cuda13"),
        ({"jax-cuda13-pjrt", "nvidia-cuda-nvcc-cu12"}, False, False, "cuda13"),
        ({"jax-cuda12-pjrt"}, True, False, "cuda"),
        (set(), True, False, "cuda"),
    ],
)
def test_cuda_is_the_one_that_jax_has(packages, ptxas, installed, extra, monkeypatch):
    from hloflow.runtime.targets import toolkit

    monkeypatch.setattr(toolkit, "installed_version", lambda name: name in packages and "1.0")
    monkeypatch.setattr(toolkit, "_system_assembler", lambda: ptxas and "13.0.88")
    target = find_target("cuda:h100")
    assert (target.installed, target.extra) == (installed, extra)


def test_toolkit_on_the_system_is_found_with_its_version(tmp_path, monkeypatch):
    from hloflow.runtime.targets import toolkit

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ptxas").write_text("#!/bin/sh\necho 'Cuda tools, release 13.0, V13.0.88'")
    (tmp_path / "bin/ptxas").chmod(0o755)
    monkeypatch.setenv("CUDA_ROOT", str(tmp_path))
    assert toolkit._system_assembler.__wrapped__() == "13.0.88"
