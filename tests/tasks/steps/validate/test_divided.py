"""A proof that is dealt round many workers finds just what one worker's would."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.export_files import SIZES, write_export
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.process import child
from hloflow.tasks.sources.reference import memory
from hloflow.tasks.steps.plan import spans
from hloflow.tasks.steps.validate import visits
from hloflow.tasks.steps.validate.proof import Crew
from hloflow.tasks.steps.validate.published import prove, source_of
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


@pytest.fixture
def a_span_a_stage(monkeypatch):
    """For a crew of three or more."""
    monkeypatch.setattr(spans, "SMALLEST_BYTES", 1)


def legs(bundle):
    return sum(part.startswith("truth") for part in read(bundle, "run")["proof"])


def assert_same_proof(source, tmp_path, **options):
    for name, crew in (("whole", 1), ("divided", 6)):
        convert_directly(source, tmp_path / name, crew=crew, **options)
    whole, divided = (read(tmp_path / name, "validation") for name in ("whole", "divided"))
    assert findings(divided) == findings(whole)
    assert divided | {"comparisons": 0} == whole | {"comparisons": 0}
    assert legs(tmp_path / "whole") == 1
    return legs(tmp_path / "divided")


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_every_comparison_of_a_decoder_is_the_same(dtype, tmp_path, a_span_a_stage, hloflow):
    source = tiny_checkpoint(tmp_path / "source", dtype=dtype)
    assert assert_same_proof(source, tmp_path, seq_len=16) == 5
    stored = [hloflow("validate", tmp_path / name, "--json").json for name in ("whole", "divided")]
    assert findings(stored[0]) == findings(stored[1])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_so_is_every_architectures(architecture, tmp_path, a_span_a_stage):
    source = tiny_checkpoint(tmp_path / "source", architecture, dtype="bfloat16")
    assert_same_proof(source, tmp_path, seq_len=16)


@pytest.mark.parametrize(
    "scanned", [pytest.param(False, marks=pytest.mark.slow), True], ids=["unrolled", "scanned"]
)
def test_so_is_a_large_exports(scanned, tmp_path, a_span_a_stage, monkeypatch):
    monkeypatch.setattr(child, "call", lambda function, *given, **_: function(*given))
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    monkeypatch.setattr(memory, "PIECE_BYTES", 50_000)
    source = write_export(tmp_path / "m", replace(SIZES["tiny"], layers=3), scanned=scanned)
    assert assert_same_proof(source, tmp_path) >= 3


@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        pytest.param(CONFIG_FAULTS["activation"], "model.layers.0", marks=pytest.mark.slow),
        (scaled, L2[:-1]),
    ],
)
def test_failure_names_the_same_first_layer(fault, layer, llama, tmp_path, a_span_a_stage):
    tamper = as_read_from(altered(llama, fault, tmp_path / "wrong"))
    whole, divided = (failing(llama, tmp_path / f"b{n}", tamper, crew=n).details for n in (1, 6))
    assert divided["layer"] == layer and findings(divided) == findings(whole)
    assert divided["passing_atol"] == whole["passing_atol"]
    for name in ("module.mlir", "inputs.safetensors", "expected.safetensors"):
        made = {Path(each["reproducer"], name).read_bytes() for each in (whole, divided)}
        assert len(made) == 1


def test_values_travel_with_the_tasks_where_no_folder_is_shared(
    llama, llama_bundle, a_span_a_stage
):
    bundle, given = Bundle.open(llama_bundle), Options()
    report = prove(
        bundle, *source_of(bundle, str(llama), given), given, None, True, Crew(6, one_machine=False)
    )
    assert findings(report.model_dump()) == findings(read(llama_bundle, "validation"))


@pytest.mark.parametrize("kind", [pytest.param("truth", marks=pytest.mark.slow), "chain"])
def test_interrupted_proof_repeats_no_finished_part(
    kind, llama, llama_bundle, tmp_path, a_span_a_stage
):
    done = []

    def interrupted(function, *given, **how):
        if function is visits._perform:
            if given[0].visit.parts == ((kind, 3),):
                raise KeyboardInterrupt
            done.extend(f"{part.kind} {part.span}" for part in given[0].visit.parts)
        return call(function, *given, **how)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call = child.call
        patch.setattr(child, "call", interrupted)
        convert_directly(llama, tmp_path / "b", crew=6, seq_len=16)
    convert_directly(llama, tmp_path / "b", crew=6, seq_len=16)
    parts = read(tmp_path / "b", "run")["proof"]
    assert f"{kind} 2" in done and {name for name in parts if parts[name]["resumed"]} == set(done)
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
def test_weights_leave_the_buckets_three_times(store, s3, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "head_dim": 128}
    folder = tiny_checkpoint(tmp_path / "source", dtype="bfloat16", **sizes)
    source, before = s3.upload(folder, "source"), s3.sent
    convert_directly(source, f"{s3.url}/b", seq_len=16, store=store)
    # The provenance takes a digest of so small a source too.
    assert 3.9 < (s3.sent - before) / (folder / "model.safetensors").stat().st_size < 4.5
