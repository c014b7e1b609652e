"""The one command for a machine with a device, with the CPU in that part."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from hloflow.runtime.targets.target import may_have_accelerator

SCRIPT = Path(__file__).parents[1] / "scripts" / "device_check"


def device_check(folder, *words):
    command = [sys.executable, SCRIPT, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def wheel(folder, name, **modules):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / name, "w") as archive:
        for module, text in modules.items():
            archive.writestr(f"{module}.py", text)
    return folder


@pytest.mark.slow
def test_every_kind_passes_and_is_timed_with_no_prefect_or_dask(tmp_path):
    absent = dict.fromkeys(("prefect", "dask", "distributed"), "raise ImportError('absent')")
    wheels = wheel(tmp_path / "wheels", "absent-1-py3-none-any.whl", **absent)
    done = device_check(tmp_path, "--target", "cpu", "--wheels", wheels, "--seconds", "3000")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "device-check.json").read_text())
    assert (result["status"], result["target"]) == ("passed", "cpu")
    assert {"export", "decoder-bf16", "decoder-f32", "convolution", "experts"} < {
        *result["bundles"]
    }
    for found in result["bundles"].values():
        assert found["stored_run"] == found["programs"] and found["worst_share"] <= 1
        assert {"load_seconds", "compile_seconds", "cached_seconds"} <= found.keys()
    decode = result["bundles"]["decoder-bf16"]["decode"]
    assert decode["stages"] == 10 and {"step_ms", "whole_program_step_ms"} <= decode.keys()


@pytest.mark.slow
def test_kind_that_fails_is_reported_and_the_rest_still_run(tmp_path):
    wheels = wheel(tmp_path / "wheels", "bad-1-py3-none-any.whl", transformers="raise OSError(7)")
    kinds = ("--kind", "experts", "--kind", "export")
    done = device_check(tmp_path, "--target", "cpu", "--wheels", wheels, *kinds)
    bundles = json.loads((tmp_path / "device-check.json").read_text())["bundles"]
    assert done.returncode == 3 and bundles["experts"]["error"] == "OSError: 7"
    assert [found["status"] for found in bundles.values()] == ["failed", "passed"]


def test_wheel_for_another_python_is_one_clear_error(tmp_path):
    wheels = wheel(tmp_path / "wheels", "blake3-1-cp27-cp27m-win32.whl")
    done = device_check(tmp_path, "--wheels", wheels)
    assert done.returncode == 2 and "make device-wheels" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(may_have_accelerator(), reason="this machine may have a device")
def test_machine_with_no_device_is_not_checked_on_its_cpu_instead(tmp_path):
    done = device_check(tmp_path)
    assert done.returncode == 2 and "--target cpu" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "device-check.json").exists()
