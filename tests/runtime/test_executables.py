"""Where executables come from: the bundle, the cache or the compiler, and when one is replaced."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from hloflow.runtime import load, xla
from hloflow.runtime.generate import session
from hloflow.runtime.targets.target import CPU, TARGETS
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from tests.pipeline import convert_directly, reseal

X = np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16)
NEGATE = b"""func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = stablehlo.negate %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}"""


@pytest.fixture(scope="module")
def clean(example, tmp_path_factory):
    return convert_directly(example, tmp_path_factory.mktemp("mlp") / "b").dest


@pytest.fixture
def misfit(clean, tmp_path):
    """Its stored executable loads, and is another program's."""
    bundle = Bundle.open(shutil.copytree(clean, tmp_path / "b"))
    other = {bundle.manifest.executables[0].path: xla.build_ahead(NEGATE, CPU).raw}
    reseal(bundle, files=bundle.manifest.files | write_recorded(bundle.root, other))
    return Bundle.open(bundle.root)


@pytest.fixture
def compiles(monkeypatch):
    made, real = [], xla.compile_and_load
    monkeypatch.setattr(xla, "compile_and_load", lambda *a: made.append(a) or real(*a))
    return made


def test_failing_first_call_falls_back_with_a_warning_and_fails_validation(misfit, clean, hloflow):
    path, loaded = misfit.manifest.executables[0].path, load(misfit.root)
    for _ in range(2):
        np.testing.assert_array_equal(loaded(arg0=X)["out0"], load(clean)(arg0=X)["out0"])
    assert path in loaded.executables.broken and path not in loaded.executables.in_use
    outcome = hloflow("validate", misfit.root, "--json")
    assert (outcome.code, outcome.json["first_failure"]) == (3, path)
    assert "failed on its first call" in outcome.json["error"]
    assert "Compiling the portable program" in outcome.err


def test_cache_that_a_failing_call_used_up_is_still_there_for_its_replacement(
    llama_bundle, monkeypatch
):
    class Failing:
        """As on a device: the call takes its arguments, and the failure comes afterwards."""

        def __init__(self, executable):
            self.executable = executable

        def execute_sharded(self, arguments):
            self.executable.execute_sharded(arguments)
            raise xla.XlaError("INTERNAL: no algorithm")

    expected = list(session.greedy(load(llama_bundle), [5, 17, 40], 6))
    real = xla.load_executable

    def failing(*arguments):
        loaded = real(*arguments)
        return xla.Loaded(Failing(loaded.executable), loaded.devices)

    monkeypatch.setattr(xla, "load_executable", failing)
    loaded = load(llama_bundle)
    assert list(session.greedy(loaded, [5, 17, 40], 6)) == expected
    assert len(loaded.executables.broken) == 6


def test_compiling_on_load_is_paid_once_and_never_takes_the_bundles_code(
    misfit, clean, compiles, empty_cache
):
    expected = load(clean)(arg0=X)["out0"]
    load(misfit.root).executable(misfit.manifest.executables[0].program)
    assert not empty_cache.exists()
    for _ in range(2):
        ours = load(misfit.root, executables=False)(arg0=X)["out0"]
        np.testing.assert_array_equal(ours, expected)
        assert len(compiles) == len(misfit.manifest.programs)


def test_conversion_and_loading_share_the_cache(example, clean, tmp_path, empty_cache):
    load(clean, executables=False)(arg0=X)
    assert convert_directly(example, tmp_path / "b", no_validate=True).compiled == 0


def test_cache_that_cannot_be_written_costs_only_time(clean, tmp_path, monkeypatch, compiles):
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("HLOFLOW_CACHE_DIR", str(tmp_path / "file" / "cache"))
    results = [load(clean, executables=False)(arg0=X)["out0"] for _ in range(2)]
    np.testing.assert_array_equal(*results)
    assert len(compiles) == 2 * len(Bundle.open(clean).manifest.programs)


@pytest.mark.parametrize("products", ["full", None])
def test_accelerators_executable_is_used_only_if_its_products_are_known(products, clean):
    """A CPU under a TPU's name plays the device."""
    from hloflow.runtime.executables import Executables
    from hloflow.runtime.hosting import Hosting

    bundle = Bundle.open(clean)
    target = replace(TARGETS["tpu:v5e"], platform="cpu")
    stored = bundle.manifest.executables[0]
    stored = stored.replace(target=target.name, build=stored.build.replace(products=products))
    bundle = Bundle(bundle.root, bundle.manifest.model_copy(update={"executables": (stored,)}))
    devices = tuple(xla.devices_of(CPU)[:1])
    executables = Executables(bundle, Hosting(target, (devices,)), use_stored=True)
    executables.load(stored.program, devices)
    assert bool(executables.in_use) == bool(products)
    assert all("f32 products" in reason for reason in executables.foreign.values())
