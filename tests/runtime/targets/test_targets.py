"""Every target compiles with no device, and a layout is judged by its memory."""

import json
import shutil

import numpy as np
import pytest

from benchmarks.checkpoint_files import write_checkpoint
from hloflow.runtime import hosting, load, xla
from hloflow.runtime.targets import gpus
from hloflow.runtime.targets.target import CPU, TARGETS, find_target
from hloflow.runtime.xla.devices import described_devices
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.spec.layout import Layout
from hloflow.spec.sizes import GIB, MIB
from hloflow.storage.bundle.reader import Bundle
from tests.executables import architectures, collectives
from tests.pipeline import convert_directly, plan_for

TANH = b"""func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.tanh %x : tensor<8xf32>
  return %0 : tensor<8xf32>
}"""

needs_cuda = pytest.mark.skipif(not TARGETS["cuda:h100"].installed, reason="no CUDA compiler")
needs_tpu = pytest.mark.skipif(not TARGETS["tpu:v5e"].installed, reason="no TPU compiler")


def small_gpu(folder, memory):
    """An A100's description but for its name and memory."""
    text = gpus.A100.target_config.replace(str(gpus.A100.memory_bytes), str(memory))
    (folder / "small.txtpb").write_text("# A comment.\n" + text.replace("A100-SXM4-80GB", "Small"))
    return f"cuda:{folder}/small.txtpb"


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Four layers of two 1 MiB matrices."""
    import jax

    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.04, (4, 2, 512, 512)).astype("float32")

    def function(x):
        for up, down in weights:
            x = x + jax.nn.relu(x @ up) @ down
        return x

    path = tmp_path_factory.mktemp("chain") / "m"
    shape = jax.ShapeDtypeStruct((1, 512), "float32")
    path.write_bytes(jax.export.export(jax.jit(function))(shape).serialize())
    return path


@needs_cuda
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        *(("a100", "sm_80"), ("h100", "sm_90"), ("h200", "sm_90"), ("b200", "sm_100")),
        *(("a100-40gb", "sm_80"), ("a10g", "sm_86"), ("l4", "sm_89"), ("l40s", "sm_89")),
    ],
)
def test_gpu_executable_holds_code_for_that_architecture(name, architecture):
    raw = xla.build_ahead(TANH, find_target(f"cuda:{name}")).raw
    assert architectures(raw) == {architecture}


@needs_tpu
@pytest.mark.parametrize("name", ["v4", "v5e", "v5p", "v6e", "7x"])
def test_tpu_is_the_one_that_libtpu_describes_and_no_other(name):
    target = find_target(f"tpu:{name}")
    assert xla.build_ahead(TANH, target).memory.code_bytes
    for count in (1, 2, 8, 16):
        devices = described_devices(target, count)
        assert len(devices) == count
        assert 0 <= devices[0].device_memory_bytes_limit - target.memory_bytes < 2 * MIB
    assert [t for t in TARGETS.values() if t.tpu and t.matches(devices[0])] == [target]


@pytest.mark.parametrize(
    "name", [pytest.param("tpu:v5e", marks=needs_tpu), pytest.param("cuda:h100", marks=needs_cuda)]
)
def test_split_layer_has_two_all_reduces_on_an_accelerator(name, llama):
    programs = plan_for(llama, seq_len=16, tensor_parallel=2).programs
    layer = programs.portable[programs.functions["forward"].stages[1].program]
    assert collectives(xla.optimised_hlo(layer, find_target(name))) == {"all-reduce": 2}


def test_targets_are_listed_with_their_memory(hloflow):
    listed = {target["name"]: target for target in hloflow("targets", "--json").json["targets"]}
    assert len(listed) == 14 and listed["cpu"]["installed"]
    assert listed["tpu:v5e"]["memory_bytes"] == pytest.approx(16 * GIB, rel=0.02)
    assert "tpu:7x" in hloflow("targets").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "tpu:v7x"], "Did you mean tpu:7x?"),
        (["--target", "cuda:h10"], "Did you mean cuda:h100?"),
        (["--target", "cuda:no/such.txtpb"], "such.txtpb doesn't exist"),
        (["--target", f"cuda:{__file__}"], "doesn't describe an NVIDIA GPU"),
        (["--devices", "0"], "auto, or a count"),
        (["--devices", "many"], "auto, or a count"),
        (["--tensor-parallel", "0"], "--tensor-parallel can't be 0"),
    ],
)
def test_bad_target_or_count_is_one_clear_error(words, message, example, hloflow):
    outcome = hloflow("plan", example, *words)
    assert outcome.code == 2 and message in outcome.err


@needs_cuda
def test_described_gpu_is_part_of_the_bundle_and_auto_finds_the_fewest(
    chain, tmp_path, empty_cache
):
    (tmp_path / "specs").mkdir()
    target = small_gpu(tmp_path / "specs", 7 * MIB)
    summary = convert_directly(chain, tmp_path / "b", target=target, devices="auto")
    shutil.rmtree(tmp_path / "specs")
    manifest = Bundle.open(tmp_path / "b").manifest
    assert manifest.layout.devices == 2 and summary.compiled == len(manifest.executables)
    assert manifest.targets[0].startswith("cuda:small-")
    assert "specs" not in (tmp_path / "b/manifest.json").read_text()
    assert load(tmp_path / "b").target == "cpu"
    convert_directly(tmp_path / "b", tmp_path / "c", target="cpu")
    again = Bundle.open(tmp_path / "c").manifest
    assert (again.layout, again.gpus) == (manifest.layout, manifest.gpus)


@needs_cuda
def test_misfit_is_refused_before_streaming_with_a_layout_that_fits(chain, tmp_path, hloflow):
    target = small_gpu(tmp_path, 7 * MIB)
    with pytest.raises(
        DoesNotFitError, match=r"(?s)8\.0 MiB of it weights.* short.*--devices 2"
    ) as caught:
        convert_directly(chain, tmp_path / "b", target=target, devices=1)
    assert caught.value.details["shortfall_bytes"] > MIB and not (tmp_path / "b").exists()

    planned = hloflow("plan", chain, "--target", target, "--devices", 2, "--compile")
    assert planned.code == 0 and "headroom" in planned.out and "compiler's" in planned.out
    warned = hloflow("plan", chain, "--target", target)
    assert warned.code == 0 and "warning: the whole model doesn't fit" in warned.err


@needs_cuda
def test_stage_that_only_the_compilers_figures_show_too_large_is_refused(tmp_path):
    (tmp_path / "m").write_text("""func.func @main(%x: tensor<1024xf32>) -> tensor<1024x1024xf32> {
      %0 = stablehlo.broadcast_in_dim %x, dims = [0] : (tensor<1024xf32>) -> tensor<1024x1024xf32>
      return %0 : tensor<1024x1024xf32>
    }""")
    with pytest.raises(DoesNotFitError, match=r"needs 4\.0 MiB"):
        convert_directly(tmp_path / "m", tmp_path / "b", target=small_gpu(tmp_path, 2 * MIB))


@needs_cuda
def test_auto_splits_a_stage_that_no_one_device_holds(chain, tmp_path):
    plan = plan_for(chain, target=small_gpu(tmp_path, 7 * MIB), devices="auto", stages=1)
    assert (plan.layout.devices, plan.layout.tensor_parallel) == (2, 2)
    assert plan.fits[0].fullest.weight_bytes == pytest.approx(4 * MIB, rel=0.01)


@needs_cuda
def test_description_that_xla_refuses_is_the_users_error(example, tmp_path):
    (tmp_path / "g.txtpb").write_text(gpus.H100.target_config.replace(": 132", ': "many"'))
    with pytest.raises(InputError, match="description"):
        convert_directly(example, tmp_path / "b", target=f"cuda:{tmp_path}/g.txtpb")


def test_stages_share_devices_where_the_host_has_too_few(llama_bundle, monkeypatch):
    layout = Layout(devices=8, tensor_parallel=2, placement={"forward": (0, 1, 2, 3, 3)})
    update = {"layout": layout, "targets": ("cuda:h100",)}
    manifest = Bundle.open(llama_bundle).manifest.model_copy(update=update)
    present = list("abcde")
    monkeypatch.setattr(xla, "unlikeness", lambda target, device: 0)
    monkeypatch.setattr(xla, "devices_of", lambda t, n: list(range(n)) if t == CPU else present)
    found = hosting.find_hosting(manifest, None)
    assert found.groups == (("a", "b"), ("a", "b"), ("c", "d"), ("c", "d"))
    del present[1:]
    assert hosting.find_hosting(manifest, None).target == CPU
    with pytest.raises(DoesNotFitError, match="over 2 devices, and this machine has 1"):
        hosting.find_hosting(manifest, "cuda:h100")


@pytest.mark.slow
@needs_cuda
def test_70b_is_planned_from_its_config_and_refused_on_one_h100(tmp_path, hloflow):
    source = write_checkpoint(tmp_path, "llama-2-70b", config_only=True)
    refused = hloflow("plan", source, "--target", "cuda:h100", "--devices", 1, "--json")
    assert refused.code == 4 and refused.json["needed_bytes"] > 137e9
    assert refused.json["layout_that_fits"] == {"devices": 2, "tensor_parallel": 1}
    words = ("--target", "cuda:h100", "--devices", "auto", "--tensor-parallel", 8, "--json")
    (fit,) = json.loads(hloflow("plan", source, *words).out)["fits"]
    assert fit["measured"] and fit["loads"][0]["weight_bytes"] == pytest.approx(138e9 / 8, rel=0.01)
