"""What the CUDA compiler is asked for, read from what it makes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.runtime import xla
from hloflow.runtime.targets import gpus
from hloflow.runtime.targets.target import TARGETS, find_target
from hloflow.runtime.xla.compiler import _compile
from hloflow.spec.errors import InputError
from hloflow.storage.bundle.reader import Bundle
from tests.checkpoints import tiny_checkpoint
from tests.executables import architectures, records
from tests.pipeline import convert_directly

H100 = TARGETS["cuda:h100"]
pytestmark = pytest.mark.skipif(not H100.installed, reason="no CUDA compiler")

NEWER_FIELDS = """
  collective_memory_granularity: 2097152  # With a brace } in a comment.
  symmetric_memory_supported: true
  data_caches { level: 2 size_bytes: 52428800 sharing { kinds: [ONE, TWO] note: "a } b" } }
  data_caches: [{ level: 1 }, { level: 0 }]
  device_interconnect_info { active_links: 18 a_later_field: 1 }
"""


def exported(function, *shapes, dtype="float32"):
    arguments = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments)


def program(function, *shapes, **options):
    return exported(function, *shapes, **options).mlir_module_serialized


def precisions(hlo):
    """Those of each call to cuBLAS and cuDNN."""
    calls = [line for line in hlo.splitlines() if re.search(r'target="__(cublas|cudnn)', line)]
    return ["full" if re.search(r"(?i)highest\W+highest", call) else "default" for call in calls]


def convolve(x, kernel):
    return jax.lax.conv(x, kernel, (1, 1), "SAME")


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    path = tmp_path_factory.mktemp("product") / "m"
    path.write_bytes(program(jnp.matmul, (64, 64), (64, 64)))
    return path


@pytest.fixture(scope="module")
def product_bundle(product, tmp_path_factory):
    return convert_directly(product, tmp_path_factory.mktemp("full") / "b", target=H100.name).dest


def test_f32_products_and_convolutions_are_compiled_in_full():
    def function(x, kernel, a):
        return convolve(x, kernel), jax.lax.cond(a[0, 0] > 0, lambda: a @ a, lambda: a)

    made = program(function, (1, 8, 16, 16), (8, 8, 3, 3), (64, 64))
    assert precisions(xla.optimised_hlo(made, H100)) == ["full", "full"]
    half = program(jnp.matmul, (64, 64), (64, 64), dtype="bfloat16")
    assert precisions(xla.optimised_hlo(half, H100)) == ["default"]


def test_grouped_product_of_experts_is_compiled_in_full():
    def function(x, experts):
        return jax.lax.ragged_dot(x, experts, jnp.array([32, 32]))

    arguments = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((64, 64), (2, 64, 64)))
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert "chlo.ragged_dot" in text
    assert set(precisions(xla.optimised_hlo(text.encode(), H100))) == {"full"}


def test_fast_keeps_the_default_in_the_stored_executable_and_is_recorded(
    product, product_bundle, tmp_path
):
    convert_directly(product, tmp_path / "b", target=H100.name, matmul_precision="fast")
    full, fast = Bundle.open(product_bundle), Bundle.open(tmp_path / "b")
    assert fast.manifest.job.options["matmul_precision"] == "fast"
    assert fast.manifest.programs == full.manifest.programs
    held = [records(each.read(each.manifest.executables[0].path)) for each in (full, fast)]
    assert [b"HIGHEST" in each for each in held] == [True, False]


@pytest.mark.slow
def test_fast_lowers_a_checkpoints_products_but_not_those_that_an_author_raised(tmp_path):
    raised = program(lambda a, b: jnp.matmul(a, b, precision="highest"), (64, 64), (64, 64))
    (tmp_path / "m").write_bytes(raised)
    found = []
    for source in (tmp_path / "m", tiny_checkpoint(tmp_path / "c", "bert", layers=1)):
        options = {"target": H100.name, "matmul_precision": "fast", "seq_len": 32}
        bundle = Bundle.open(convert_directly(source, f"{source}-b", **options).dest)
        stored = (records(bundle.read(each.path)) for each in bundle.manifest.executables)
        found.append(any(b"HIGHEST" in each for each in stored))
    assert found == [True, False]


def test_no_executable_is_stored_for_a_convolution_and_the_manifest_says_so(tmp_path, hloflow):
    (tmp_path / "m").write_bytes(program(convolve, (1, 8, 16, 16), (8, 8, 3, 3)))
    summary = convert_directly(tmp_path / "m", tmp_path / "b", target=["cpu", H100.name])
    manifest = Bundle.open(tmp_path / "b").manifest
    assert [each.target for each in manifest.executables] == ["cpu"]
    [deferred] = manifest.compiled_on_device
    assert deferred.target == H100.name and "cuDNN" in deferred.reason
    assert deferred.memory.argument_bytes >= 4 * 8 * 16 * 16
    assert summary.validation.targets == {"cpu": "run and passed", H100.name: "compiled, not run"}
    assert "1 that the device compiles" in hloflow("inspect", tmp_path / "b").out


@pytest.mark.slow
def test_sort_takes_no_scratch_size_from_a_table_of_other_devices():
    versioned = gpus.H100.target_config.replace("core_count", 'cub_version: "3.1.2" core_count')
    hlo = xla.optimised_hlo(program(jnp.sort, (1 << 17,)), find_target(f"cuda:{versioned}"))
    assert " sort(" in hlo and "custom-call" not in hlo


def test_chained_products_are_one_cuda_graph(tmp_path):
    def chain(x, weight):
        for _ in range(8):
            x = jnp.sin(x @ weight)
        return x

    _compile(program(chain, (64, 64), (64, 64)), H100, None, xla_dump_to=str(tmp_path))
    final = max(tmp_path.glob("*thunk_sequence*.txt"), key=lambda path: len(path.name)).read_text()
    assert re.findall(r"(?m)^\d+: (\w+)", final) == ["kCommandBuffer"]
    assert len(re.findall(r"(?m)^\s+\d+: kCublasLtMatmul", final)) == 8


def test_description_with_fields_of_a_newer_xla_compiles(tmp_path):
    text = gpus.H100.target_config.replace("gpu_device_info {", "gpu_device_info {" + NEWER_FIELDS)
    (tmp_path / "new.txtpb").write_text(text + "\nanother_later_field { a: 1 }")
    target = find_target(f"cuda:{tmp_path}/new.txtpb")
    raw = xla.build_ahead(program(jnp.tanh, (8,)), target).raw
    assert architectures(raw) == {"sm_90"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("core_count", "core_cuont", "Did you mean core_count?"),
        ("\n}", "", "ends early"),
        ("platform_name", "} platform_name", "where a field should be"),
        ("cuda_compute_capability", "rocm_compute_capability", "no cuda_compute_capability"),
    ],
)
def test_damaged_description_is_one_clear_error(old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        find_target("cuda:" + gpus.H100.target_config.replace(old, new))


def test_rounding_written_out_is_numpys():
    from hloflow.ir import mlir
    from hloflow.ir.rewrite import precision

    a, b = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
    with mlir.context():
        module = mlir.parse(program(jnp.matmul, (8, 8), (8, 8)))
        precision.round_operands(module, 7)
        [ours] = xla.load_on_cpu(mlir.to_bytecode(module)).on_host([a, b])
    theirs = np.matmul(*(x.astype(jnp.bfloat16).astype("float64") for x in (a, b)))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
