"""`plan` shows a job that doesn't fit, and what it offers does fit."""

import re
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.runtime.targets import gpus
from hloflow.runtime.targets.target import TARGETS
from hloflow.spec.errors import DoesNotFitError
from hloflow.spec.options import Options
from hloflow.spec.sizes import GIB, MIB
from hloflow.tasks.steps.plan.projection import WORKER_BYTES, Projection
from hloflow.tasks.steps.plan.room import memory_refusal
from tests.pipeline import plan_for

needs_cuda = pytest.mark.skipif(not TARGETS["cuda:h100"].installed, reason="no CUDA compiler")

MATRIX, ROW = "tensor<512x512xf32>", "tensor<1x512xf32>"


@pytest.fixture
def words(tmp_path):
    """For planning four products by matrices of 1 MiB, on a GPU with so much memory."""
    weights = ", ".join(f'%w{n}: {MATRIX} loc("w{n}")' for n in range(4))
    products = (
        f"%x{n + 1} = stablehlo.dot %x{n}, %w{n} : ({ROW}, {MATRIX}) -> {ROW}" for n in range(4)
    )
    body = "\n".join([*products, f"return %x4 : {ROW}"])
    (tmp_path / "m").write_text(
        f'func.func @main(%x0: {ROW} loc("x"), {weights}) -> {ROW} {{\n{body}\n}}'
    )
    save_file({f"w{n}": np.eye(512, dtype="f4") for n in range(4)}, tmp_path / "w.safetensors")

    def for_gpu(memory):
        text = gpus.A100.target_config.replace(str(gpus.A100.memory_bytes), str(memory))
        (tmp_path / "g.txtpb").write_text(text.replace("A100-SXM4-80GB", "Small"))
        source = tmp_path / "m", "--checkpoint", tmp_path / "w.safetensors"
        return "plan", *source, "--target", f"cuda:{tmp_path}/g.txtpb"

    return for_gpu


def test_job_too_large_for_a_worker_is_shown_with_a_limit_that_fits(example, hloflow):
    shown = hloflow("plan", example, "--memory-limit", "100MB")
    assert shown.code == 4 and "per task" in shown.out and "error" not in shown.out
    limit = re.search(r"It would fit with --memory-limit (\w+)\.", shown.err)[1]
    fitting = hloflow("plan", example, "--memory-limit", limit, "--json")
    refused = hloflow("plan", example, "--memory-limit", "100MB", "--json").json
    assert fitting.code == 0 and fitting.json.items() <= refused.items()
    assert (refused["exit_code"], refused["available_bytes"]) == (4, 100_000_000)
    assert 0 <= refused["memory_limit_that_fits"] - refused["needed_bytes"] < MIB


@pytest.mark.parametrize(
    ("gib", "options", "offer"),
    [
        (12, {"workers": 8}, "--memory-limit 12GiB --workers 2."),
        (12, {"workers": 8}, "With --no-validate a worker needs only 280.0 MiB."),
        (34, {}, "--memory-limit 34GiB on a machine with 40.0 GiB"),
        (34, {"scheduler": "s:1", "memory_limit": GIB}, "34GiB, on workers that have as much"),
    ],
)
def test_offer_suits_the_machine(gib, options, offer, monkeypatch):
    monkeypatch.setattr("hloflow.tasks.base.process.memory.total_bytes", lambda: 32 * GIB)
    tasks = {"stream": 100 * MIB, "validate": gib * GIB - WORKER_BYTES}
    assert offer in str(
        memory_refusal(Projection(task_bytes=tasks, disk_bytes=0), Options(**options))
    )


@needs_cuda
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--devices", 1], "the model doesn't fit on 1 device"),
        pytest.param(["--stages", 1], "the stage", marks=pytest.mark.slow),
    ],
)
def test_model_too_large_for_its_devices_is_shown_with_a_layout(flags, cause, words, hloflow):
    shown = hloflow(*words(3 * MIB), *flags)
    assert shown.code == 4 and "doesn't fit at once" in shown.out and "headroom" in shown.out
    assert cause in shown.err and "streamed" not in shown.err
    offered = re.search(r"It would fit with (.*)\.", shown.err)[1].split()
    assert offered[:2] == ["--devices", "2"]
    kept = [] if flags[0] in offered else flags
    assert hloflow(*words(3 * MIB), *kept, *offered).code == 0


def test_no_layout_and_too_little_memory_are_both_told_beside_the_plan(words, hloflow):
    flags = "--devices", "auto", "--memory-limit", "100MB", "--json"
    refused = hloflow(*words(1024), *flags).json
    assert refused["exit_code"] == 4 and len(refused["weights"]) == 4
    assert [fit["fits"] for fit in refused["fits"]] == [False]
    assert refused["shortfall_bytes"] > 3 * MIB and "layout_that_fits" not in refused
    assert re.search(
        r"(?s)No layout.*Also, the \w+ step needs.*--memory-limit \d", refused["error"]
    )


@needs_cuda
@pytest.mark.slow
def test_stage_that_the_compiler_refuses_is_shown_as_not_fitting(words, hloflow, tmp_path):
    plan, source, *_, flag, target = words(2 * MIB)
    source.write_text("""func.func @main(%x: tensor<1024xf32>) -> tensor<1024x1024xf32> {
      %0 = stablehlo.broadcast_in_dim %x, dims = [0] : (tensor<1024xf32>) -> tensor<1024x1024xf32>
      return %0 : tensor<1024x1024xf32>
    }""")
    shown = hloflow(plan, source, flag, target, "--compile")
    assert shown.code == 4 and "doesn't fit at once" in shown.out and "needs 4.0 MiB" in shown.err


@needs_cuda
def test_host_that_runs_out_of_memory_is_not_taken_for_a_full_device(example, monkeypatch):
    starved = DoesNotFitError("ran out of memory", "Free some, or lower --workers.")
    monkeypatch.setattr("hloflow.tasks.steps.plan.layouts.build", Mock(side_effect=starved))
    with pytest.raises(DoesNotFitError) as raised:
        plan_for(example, target=["cuda:h100"], devices="auto")
    assert raised.value is starved
