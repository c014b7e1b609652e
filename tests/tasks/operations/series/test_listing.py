import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.locate.training import step_of
from hloflow.tasks.operations.series import promotion
from tests.pipeline import convert_directly, tree
from tests.series import everywhere

RELEASED = Path(__file__).parents[3] / "bundles"


def listed(hloflow, root, *words):
    return hloflow("list", root, "--json", *words).json["bundles"]


@everywhere
def test_bundles_come_in_order_of_step_with_their_labels_and_names(shelf, hloflow):
    shelf.add(1000, labels={"team": "search"})
    promotion.promote(early := shelf.add(900, loss=1, labels={"team": "ads"}), "prod")
    files.write_bytes(shelf / "notes/manifest.json", b'{"another": "tool"}')
    first, second = listed(hloflow, shelf.root.rpartition("/")[0])
    assert (first["dest"], first["step"], second["step"]) == (early, 900, 1000)
    assert (first["labels"], first["names"], second["names"]) == ({"team": "ads"}, ["prod"], [])
    assert first["bytes"] == sum(file.size for file in files.list_files(early).values())
    assert first["weights_digest"] == Bundle.open(early).manifest.weights_digest
    for words, steps in [
        (["--label", "team=search"], [1000]),
        (["--label", "team", "--max-step", 999], [900]),
        (["--name", "prod", "--target", "cpu"], [900]),
        (["--verdict", "failed"], []),
    ]:
        assert [each["step"] for each in listed(hloflow, shelf.root, *words)] == steps


def test_released_bundles_are_listed_named_and_pruned(tmp_path, hloflow):
    for step, name in enumerate(("v1-safetensors", "v1-zarr", "v2-chunks"), 1):
        shutil.copytree(RELEASED / name, tmp_path / f"checkpoint-{step}")
    found = listed(hloflow, tmp_path, "--verdict", "passed", "--html", tmp_path / "list.html")
    assert [each["step"] for each in found] == [1, 2, 3]
    assert all(each["source"] and each["finished"] and each["worst_share"] >= 0 for each in found)
    assert hloflow("promote", tmp_path / "checkpoint-1", "prod").code == 0
    assert hloflow("prune", tmp_path, "--keep", 1).code == 0
    assert sorted(each["step"] for each in listed(hloflow, tmp_path)) == [1, 3]


def test_failed_attempt_is_listed_and_hidden_until_one_succeeds(
    example, mlp_bundle, tmp_path, hloflow
):
    np.savez(inputs := tmp_path / "in.npz", arg0=np.ones((2, 16), "float32"))
    dest = tmp_path / "run/checkpoint-5"
    [spec] = next(iter(Bundle.open(mlp_bundle).manifest.functions.values())).outputs
    np.savez(wrong := tmp_path / "out.npz", **{spec.name: np.full(spec.shape, 9, "float32")})
    with pytest.raises(ValidationError) as caught:
        convert_directly(example, dest, inputs=inputs, expected=wrong, label="a=b")
    assert [path.name for path in dest.parent.iterdir()] == [".hloflow-series"]
    [entry] = listed(hloflow, dest.parent)
    assert (entry["dest"], entry["verdict"], entry["labels"]) == (str(dest), "failed", {"a": "b"})
    assert entry["report"] == f"{caught.value.details['reproducer']}/report.html"
    convert_directly(example, dest)
    assert [path.name for path in dest.parent.iterdir()] == ["checkpoint-5"]


def test_what_varies_stays_out_of_what_is_reproducible(example, tmp_path, mlp_bundle, hloflow):
    source = Path(shutil.copy(example, tmp_path / "step_7.mlir"))
    summary = convert_directly(source, dest := tmp_path / "b", label=["night=1"])
    assert (summary.step, summary.labels) == (7, {"night": "1"})
    assert Bundle.open(dest).manifest.job == Bundle.open(mlp_bundle).manifest.job
    assert tree(dest, "programs", "weights") == tree(mlp_bundle, "programs", "weights")
    again = hloflow("convert", source, dest, "--label", "night=2", "--json")
    assert again.json["up_to_date"] and "keeps the labels" in again.err


def test_trainers_own_step_wins_over_names(tmp_path):
    (source := tmp_path / "checkpoint-3").mkdir()
    assert step_of(str(tmp_path), Options(), "/out/step-4") == 4
    assert step_of(str(source), Options(), "/out/step-4") == 3
    (source / "trainer_state.json").write_text(json.dumps({"global_step": 0}))
    assert step_of(str(source), Options(), "/out/step-4") == 0
    assert step_of(str(source), Options(step=9), "/out/step-4") == 9


def test_page_plots_each_series_and_keeps_users_text_as_text(shelf, hloflow, tmp_path):
    for name in ("a-step-1", "a-step-2", "<img src=x>-step-1"):
        shelf.add(name, loss=2, labels={"note": "<script>alert(1)</script>"})
    page = tmp_path / "list.html"
    for _ in range(2):
        assert hloflow("list", shelf.root, "--html", page).code == 0
    text = page.read_text()
    assert text.count("<h2>") == 2 and text.count("● perplexity") == 1  # One point is no plot.
    assert "<img" not in text and "<script" not in text and "&lt;script&gt;" in text
    page.write_text("my own page")
    assert (
        hloflow("list", shelf.root, "--html", page).code == 2 and page.read_text() == "my own page"
    )


def test_page_starts_with_what_is_served_and_what_was_refused(shelf, hloflow):
    gated = Options(promote="prod", baseline="prod", eval_text="t")
    for step, loss in ((40, 1), (60, 1 + np.log(167))):
        dest = shelf.add(step, loss=loss)
        promotion.promote_job(dest, gated, lambda url, _: Bundle.open(url).manifest.quality)
    page = Path(shelf.root).parent / "list.html"
    assert hloflow("list", shelf.root, "--html", page).code == 0
    first, bundles = page.read_text().split("<h2>")
    assert re.search(r"box bad.*prod is step 40\..*Step 60 was refused.*167 times", first)
    assert re.findall(r'class="badge \w+">(\w+)', bundles) == ["refused", "prod", "passed"]
    links = re.findall('href="(.*?)"', bundles)
    assert len(links) == 2 and all((page.parent / link).is_file() for link in links)


def test_mistakes_are_named(shelf, hloflow):
    assert "doesn't exist" in hloflow("list", shelf.root).err
    assert "doesn't exist" in hloflow("prune", shelf.root, "--keep", 1).err
    assert "Did you mean passed" in hloflow("list", shelf.add(1), "--verdict", "pased").err
    assert hloflow("prune", shelf.root).code == hloflow("prune", shelf.root, "--keep", 0).code == 2
