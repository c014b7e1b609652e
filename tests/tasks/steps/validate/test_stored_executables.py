"""`validate` doesn't let a portable program pass in a stored executable's name."""

import shutil

import pytest

from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from tests.pipeline import convert_directly, reseal


@pytest.fixture(scope="module")
def clean(example, tmp_path_factory):
    return convert_directly(example, tmp_path_factory.mktemp("mlp") / "b").dest


@pytest.fixture
def bundle(clean, tmp_path):
    return Bundle.open(shutil.copytree(clean, tmp_path / "b"))


@pytest.mark.parametrize("against", [False, True])
def test_an_executable_that_does_not_load_fails(bundle, example, hloflow, against):
    path = bundle.manifest.executables[0].path
    reseal(bundle, files=bundle.manifest.files | write_recorded(bundle.root, {path: b"\xff" * 9}))
    words = ["validate", bundle.root, "--json", *["--against", example] * against]
    outcome = hloflow(*words)
    assert (outcome.code, outcome.json["first_failure"]) == (3, path)
    assert "doesn't load" in outcome.json["error"]
    assert hloflow(*words, "--no-executables").code == 0


def test_executables_for_other_machines_are_never_reported_as_checked(bundle, hloflow):
    build = bundle.manifest.executables[0].build.model_copy(update={"versions": {"jaxlib": "0.1"}})
    foreign = tuple(e.model_copy(update={"build": build}) for e in bundle.manifest.executables)
    reseal(bundle, executables=foreign)
    named = hloflow("validate", bundle.root, "--target", "cpu")
    assert named.code == 3 and "jaxlib 0.1 built it" in named.err
    report = hloflow("validate", bundle.root, "--json").json
    assert not report["executables_run"]
    assert set(report["executables_passed_over"]) == {each.path for each in foreign}
