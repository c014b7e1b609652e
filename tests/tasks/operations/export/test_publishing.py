"""What every format shares: the check, and the care for DEST."""

import sys

import pytest

from hloflow.ir.partition import join
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.export import ExportOptions
from hloflow.spec.job_file import parse_job_file
from hloflow.storage.fs import files
from hloflow.tasks.operations.batch.jobs import expand
from hloflow.tasks.operations.export import replay
from hloflow.tasks.operations.export.exporter import export
from hloflow.tasks.steps.dest.export_destination import Destination
from tests import modules
from tests.pipeline import tree

STABLEHLO = "--to", "stablehlo"


def test_dest_is_kept_unless_it_is_this_export_or_may_be_replaced(hloflow, transformer, tmp_path):
    path = tmp_path / "m.mlir"
    assert not hloflow("export", transformer, path, *STABLEHLO, "--json").json["up_to_date"]
    assert hloflow("export", transformer, path, *STABLEHLO, "--json").json["up_to_date"]
    good = path.read_bytes()
    path.write_bytes(edited := good.replace(b"stablehlo.add", b"stablehlo.subtract", 1))
    refused = hloflow("export", transformer, path, *STABLEHLO)
    assert (refused.code, path.read_bytes()) == (2, edited) and "--overwrite" in refused.err
    assert hloflow("export", transformer, path, *STABLEHLO, "--overwrite").code == 0
    assert tree(tmp_path) == {"m.mlir": good}


def test_folder_of_other_things_is_never_replaced(hloflow, transformer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for dest in (tmp_path, transformer, transformer / "inside"):
        assert hloflow("export", transformer, dest, "--to", "orbax", "--overwrite").code == 2
    assert tree(tmp_path) == {"notes.txt": b"mine"} and not (transformer / "inside").exists()


def test_overwrite_deletes_only_what_an_export_wrote(hloflow, transformer, tmp_path):
    (tmp_path / "m.mlir").write_text("module {}")
    assert hloflow("export", transformer, tmp_path / "m.mlir", *STABLEHLO, "--overwrite").code == 2
    assert tree(tmp_path) == {"m.mlir": b"module {}"}
    place = Destination(str(tmp_path / "model"), "job", "model", "graph")
    with place.staging() as path:
        files.write_bytes(files.join(path, "graph"), b"ours")
        place.publish(path)
    place.require_free(overwrite=True)
    (tmp_path / "model" / "vocabulary.txt").write_text("theirs")
    with pytest.raises(InputError, match=r"didn't write: vocabulary\.txt"):
        place.require_free(overwrite=True)
    (tmp_path / "model" / "hloflow-export.json").unlink()
    with pytest.raises(InputError, match="that hloflow wrote"):
        place.require_free(overwrite=True)


@pytest.mark.parametrize("whole_bytes", [0, 1 << 30], ids=["in pieces", "whole"])
def test_wrong_export_is_not_published(
    transformer, tmp_path, monkeypatch, in_this_process, whole_bytes
):
    monkeypatch.setattr(replay, "WHOLE_BYTES", whole_bytes)
    monkeypatch.setattr(replay, "PIECE_BYTES", 20_000)
    path, options = tmp_path / "m.mlir", ExportOptions(to="stablehlo", weights="arguments")
    assert ("pieces" in export(str(transformer), str(path), options).checked) == (not whole_bytes)
    before, honest = tree(tmp_path), join._argument

    def first_layer_twice(end, operand, *rest):
        return honest(end, operand.model_copy(update={"index": operand.index and 0}), *rest)

    monkeypatch.setattr(join, "_argument", first_layer_twice)
    options = options.model_copy(update={"overwrite": True, "stablehlo_version": "1.9.0"})
    for dest in (path, tmp_path / "new" / "m.mlir"):
        with pytest.raises(ValidationError, match="logits is off by"):
            export(str(transformer), str(dest), options)
    assert tree(tmp_path) == before and list(tmp_path.iterdir()) == [path]


def test_export_that_loses_an_effect_is_not_published(
    bundle_of, tmp_path, monkeypatch, in_this_process
):
    bundle, honest = bundle_of(modules.UNUSED_CALLS), join.join

    def forgetful(*given):
        module = honest(*given)
        next(op for op in join.mlir.walk(module.operation) if "custom_call" in op.name).erase()
        return module

    monkeypatch.setattr(join, "join", forgetful)
    with pytest.raises(ValidationError, match="its host calls are log, log, inner"):
        export(str(bundle), str(tmp_path / "m.mlir"), ExportOptions(to="stablehlo"))


@pytest.mark.parametrize("remote", [False, True])
def test_replaced_folder_keeps_nothing_of_the_old_one(remote, request, tmp_path):
    url = f"{request.getfixturevalue('s3').url}/model" if remote else str(tmp_path / "model")
    for job in ("old", "new"):
        place = Destination(url, job, "model", "graph")
        assert not place.is_current()
        with place.staging() as path:
            for name in ("graph", f"parts/{job}"):
                files.write_bytes(files.join(path, name), job.encode())
            place.publish(path)
        assert place.is_current()
    assert list(files.list_files(url)) == ["graph", "hloflow-export.json", "parts/new"]
    files.write_bytes(files.join(url, "graph"), b"bad")
    assert not place.is_current()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["m.onnx", "--to", "onnx"], "--to can't be onnx"),
        (["m.txt", *STABLEHLO], ".mlir or .mlirbc"),
        (["m", "--to", "coreml"], ".mlpackage"),
        (["m", "--to", "orbax", "--optimize"], "only for stablehlo"),
        (["m.mlir", *STABLEHLO, "--function", "mian"], "Did you mean main?"),
        (["m.mlir", *STABLEHLO, "--stablehlo-version", "9.0.0"], "Choose a version from"),
    ],
)
def test_bad_usage_is_one_clear_error(hloflow, transformer, tmp_path, words, cause):
    refused = hloflow("export", transformer, tmp_path / words[0], *words[1:])
    assert refused.code == 2 and cause in refused.err and not list(tmp_path.iterdir())


def test_missing_extra_is_named(hloflow, transformer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    refused = hloflow("export", transformer, tmp_path / "m", "--to", "savedmodel")
    assert refused.code == 2 and 'pip install "hloflow[tensorflow]"' in refused.err


JOB = "[[job]]\nsource = 'in/a.mlir'\ndest = 'b'\noverwrite = true\n[[job.export]]\n"


def test_job_file_places_each_export(tmp_path):
    text = f"{JOB}to = 'stablehlo'\ndest = 'out/{{stem}}.mlirbc'\noptimize = true"
    (entry,) = expand(parse_job_file(text.encode(), "f.toml"), str(tmp_path))
    wanted = ExportOptions(to="stablehlo", optimize=True, overwrite=True)
    assert [(e.dest, e.options) for e in entry.exports] == [(f"{tmp_path}/out/a.mlirbc", wanted)]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("dest = 'x'", "export 1: to is missing"),
        ("to = 'orbax'", "dest is missing"),
        ("to = 'orbax'\ndest = 'x'\noptimise = true", "Did you mean optimize"),
        ("to = 'orbax'\ndest = 'b'", "both have the dest"),
    ],
)
def test_mistake_in_an_export_table_is_named(table, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        expand(parse_job_file((JOB + table).encode(), "f.toml"), str(tmp_path))
