import os
import sys
import time

import pytest

from hloflow.runtime.targets import target as targets
from hloflow.spec.errors import InputError
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.process import child
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly

CUSTOM_CALL = """
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = stablehlo.custom_call @my_kernel(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
"""


def installed(name):
    missing = not targets.find_target(name).installed
    return pytest.param(name, marks=pytest.mark.skipif(missing, reason=f"no compiler for {name}"))


ACCELERATORS = pytest.mark.parametrize("target", [installed("tpu:v5e"), installed("cuda:h100")])


@ACCELERATORS
def test_accelerator_is_added_to_a_bundle_once_a_program_and_labelled_not_run(
    target, llama_bundle, tmp_path, empty_cache
):
    assert convert_directly(llama_bundle, tmp_path / "cpu", no_validate=True).compiled == 6
    summary = convert_directly(llama_bundle, tmp_path / "b", target=target)
    assert (summary.stages, summary.compiled) == (5, 6)
    assert summary.validation.targets == {"cpu": "run and passed", target: "compiled, not run"}
    bundle = Bundle.open(tmp_path / "b")
    layer = bundle.manifest.functions["forward"].stages[1]
    (built,) = (
        e for e in bundle.manifest.executables if (e.target, e.program) == (target, layer.program)
    )
    weights = sum(bundle.weights[a.name].nbytes for a in layer.arguments if a.kind == "weight")
    assert built.memory.argument_bytes >= weights
    assert len(bundle.read(built.path)) > 4 * len(bundle.program(layer.program))


def test_next_fine_tune_compiles_nothing_unless_the_cache_is_damaged(llama, tmp_path, empty_cache):
    options = {"seq_len": 16, "forward_only": True}
    assert convert_directly(llama, tmp_path / "a", **options).compiled == 3
    tuned = tiny_checkpoint(tmp_path / "tuned", dtype="bfloat16", seed=1)
    assert convert_directly(tuned, tmp_path / "b", **options).compiled == 0
    for entry in (empty_cache / "executables").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert convert_directly(tuned, tmp_path / "c", **options).compiled == 3


@pytest.mark.parametrize("no_validate", [True, False])
@pytest.mark.parametrize("target", ["cpu", installed("tpu:v5e"), installed("cuda:h100")])
def test_custom_call_that_the_target_lacks_is_named(target, no_validate, tmp_path):
    (tmp_path / "m").write_text(CUSTOM_CALL)
    with pytest.raises(InputError, match="the custom call my_kernel, which"):
        convert_directly(tmp_path / "m", tmp_path / "b", target=target, no_validate=no_validate)
    assert not (tmp_path / "b").exists()


def test_missing_compiler_names_its_extra(monkeypatch):
    monkeypatch.setattr(targets, "installed_version", lambda package: None)
    with pytest.raises(InputError, match=r'pip install "hloflow\[tpu\]"'):
        targets.find_target("tpu:v5e").require_compiler()


def test_crash_or_hang_in_a_child_is_a_clear_error_and_the_next_call_works():
    child.stop_idle()
    with pytest.raises(InputError, match=r"crashed \(SIGABRT\) while compiling x"):
        child.call(os.abort, doing="compiling x")
    with pytest.raises(InputError, match="--compile-timeout"):
        child.call(time.sleep, 600, doing="compiling x", timeout=0.1)
    assert child.call(os.getpid, doing="x") == child.call(os.getpid, doing="x") != os.getpid()


@pytest.mark.skipif(not targets.find_target("cuda:h100").installed, reason="no CUDA compiler")
def test_a_cpu_executable_does_not_say_where_its_compilers_were_installed(llama_bundle):
    bundle = Bundle.open(llama_bundle)
    stored = [bundle.read(each.path) for each in bundle.manifest.executables]
    assert stored and not any(os.fsencode(sys.prefix) in raw for raw in stored)
