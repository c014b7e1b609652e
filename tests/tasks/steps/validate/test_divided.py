"""A validation in many tasks finds just what one in few would, and repeats no finished one."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.export_files import SIZES, write_export
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.process import child
from hloflow.tasks.sources.reference import memory
from hloflow.tasks.steps.validate import run_task
from hloflow.tasks.steps.validate.published import source_of, validate_afresh
from hloflow.tasks.steps.validate.validator import InOrder
from tests.checkpoints import ARCHITECTURES, tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.steps.validate.faults import (
    CONFIG_FAULTS,
    L2,
    altered,
    as_read_from,
    failing,
    scaled,
)
from tests.tasks.steps.validate.findings import findings, read

WHOLE, A_STAGE = 1 << 40, 1


def legs(bundle):
    return sum(name.startswith("reference-0") for name in read(bundle, "run")["validation_tasks"])


def assert_same_findings(source, tmp_path, spans_of, **options):
    for name, size in (("whole", WHOLE), ("divided", A_STAGE)):
        spans_of(size)
        convert_directly(source, tmp_path / name, **options)
    whole, divided = (read(tmp_path / name, "validation") for name in ("whole", "divided"))
    assert findings(divided) == findings(whole)
    assert divided | {"comparisons": 0} == whole | {"comparisons": 0}
    assert legs(tmp_path / "whole") == 1
    return legs(tmp_path / "divided")


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_every_comparison_of_a_decoder_is_the_same(dtype, tmp_path, spans_of, hloflow):
    source = tiny_checkpoint(tmp_path / "source", dtype=dtype)
    assert assert_same_findings(source, tmp_path, spans_of, seq_len=16) == 5
    stored = [hloflow("validate", tmp_path / name, "--json").json for name in ("whole", "divided")]
    assert findings(stored[0]) == findings(stored[1])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_so_is_every_architectures(architecture, tmp_path, spans_of):
    source = tiny_checkpoint(tmp_path / "source", architecture, dtype="bfloat16")
    assert_same_findings(source, tmp_path, spans_of, seq_len=16)


@pytest.mark.parametrize(
    "scanned", [pytest.param(False, marks=pytest.mark.slow), True], ids=["unrolled", "scanned"]
)
def test_so_is_a_large_exports(scanned, tmp_path, spans_of, monkeypatch):
    monkeypatch.setattr(child, "call", lambda function, *given, **_: function(*given))
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    monkeypatch.setattr(memory, "PIECE_BYTES", 50_000)
    source = write_export(tmp_path / "m", replace(SIZES["tiny"], layers=3), scanned=scanned)
    assert assert_same_findings(source, tmp_path, spans_of) >= 3


@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        pytest.param(CONFIG_FAULTS["activation"], "model.layers.0", marks=pytest.mark.slow),
        (scaled, L2[:-1]),
    ],
)
def test_failure_names_the_same_first_layer(fault, layer, llama, tmp_path, spans_of):
    tamper = as_read_from(altered(llama, fault, tmp_path / "wrong"))
    whole, divided = (
        spans_of(n) or failing(llama, tmp_path / f"b{n}", tamper).details for n in (WHOLE, A_STAGE)
    )
    assert divided["layer"] == layer and findings(divided) == findings(whole)
    assert divided["passing_atol"] == whole["passing_atol"]
    for name in ("module.mlir", "inputs.safetensors", "expected.safetensors"):
        made = {Path(each["reproducer"], name).read_bytes() for each in (whole, divided)}
        assert len(made) == 1


def test_values_travel_with_the_tasks_where_no_folder_is_shared(llama, llama_bundle):
    bundle, given, executor = Bundle.open(llama_bundle), Options(), InOrder()
    executor.one_machine = False
    report = validate_afresh(
        bundle, *source_of(bundle, str(llama), given), given, None, True, executor
    )
    assert findings(report.model_dump()) == findings(read(llama_bundle, "validation"))


@pytest.mark.parametrize("kind", [pytest.param("reference", marks=pytest.mark.slow), "chain"])
def test_interrupted_validation_repeats_no_finished_task(
    kind, llama, llama_bundle, tmp_path, spans_of
):
    done = []

    def interrupted(function, *given, **how):
        if function is run_task._perform:
            if given[0].task == (kind, 0, 3):
                raise KeyboardInterrupt
            done.append(str(given[0].task))
        return call(function, *given, **how)

    spans_of(A_STAGE)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call = child.call
        patch.setattr(child, "call", interrupted)
        convert_directly(llama, tmp_path / "b", seq_len=16)
    convert_directly(llama, tmp_path / "b", seq_len=16)
    tasks = read(tmp_path / "b", "run")["validation_tasks"]
    assert f"{kind}-0-2" in done and {name for name in tasks if tasks[name]["resumed"]} == set(done)
    assert findings(read(tmp_path / "b", "validation")) == findings(
        read(llama_bundle, "validation")
    )


def test_finished_check_of_other_weights_is_not_kept(llama, tmp_path, monkeypatch):
    source = altered(llama, {}, tmp_path / "source")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hloflow.flows.conversion.publish", interrupt)
        convert_directly(source, tmp_path / "b", seq_len=16)
    tamper = as_read_from(altered(llama, scaled, tmp_path / "wrong"))
    with pytest.raises(ValidationError, match="k_proj"):
        convert_directly(source, tmp_path / "b", tamper=tamper, seq_len=16)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_weights_leave_the_buckets_four_times(store, s3, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "head_dim": 128}
    folder = tiny_checkpoint(tmp_path / "source", dtype="bfloat16", layers=12, **sizes)
    source, before = s3.upload(folder, "source"), s3.sent
    convert_directly(source, f"{s3.url}/b", seq_len=16, store=store)
    # One layer of the twelve is read as often again, for the deep checks.
    assert 4.1 < (s3.sent - before) / (folder / "model.safetensors").stat().st_size < 4.6
