"""The one command for a machine with a device, with the CPU in that part."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from hloflow.runtime.targets.target import may_have_accelerator
from scripts.device_check.goals import goals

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
    assert {"export", "decoder-bf16", "decoder-f32", "convolution", "experts", "hybrid"} < {
        *result["bundles"]
    }
    for found in result["bundles"].values():
        assert found["stored_run"] == found["programs"] and found["worst_share"] <= 1
        assert {"load_seconds", "compile_seconds", "cached_seconds"} <= found.keys()
    assert len(result["goals"]) == 6 and all(g["ratio"] > 0 for g in result["goals"].values())
    assert len(result["bundles"]["large-bf16"]["designs_ms"]) == 5


@pytest.mark.slow
def test_run_that_is_cut_off_leaves_its_findings_and_no_process(tmp_path):
    hangs = wheel(
        tmp_path / "w", "a-1-py3-none-any.whl", transformers="__import__('time').sleep(999)"
    )
    words = ["--target", "cpu", "--wheels", hangs, "--kind", "export", "--kind", "experts"]
    command = [sys.executable, SCRIPT, *words]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as check:
        assert any(line.split() == ["export", "passed"] for line in check.stdout)
        started = psutil.Process(check.pid).children(recursive=True)
        check.terminate()
    result = json.loads((tmp_path / "device-check.json").read_text())
    assert result["status"] == result["bundles"]["experts"]["status"] == "unfinished"
    assert result["bundles"]["export"]["worst_share"] <= 1
    alive = psutil.wait_procs(started, timeout=5)[1]
    assert started and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_goals_are_ratios_of_the_figures_that_are_there():
    large = {
        "token_ms": 6,
        "bytes_a_token": 15e9,
        "copy_bytes_a_second": 3e12,
        "first_token_seconds": 12,
        "transformers_first_token_seconds": 20,
        "read_seconds": 8,
        "designs_ms": {"joined": 5, "whole_jit": 8},
    }
    found = goals({"large-bf16": large, "large-int8": {"token_ms": 5}})
    assert {name: (goal["ratio"], goal["met"]) for name, goal in found.items()} == {
        "bandwidth": (0.833, True),
        "token_to_whole_program": (1.2, False),
        "first_token_to_transformers": (0.6, True),
        "int8_to_bf16": (1.2, False),
    }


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
