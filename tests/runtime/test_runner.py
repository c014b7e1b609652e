import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from hloflow.runtime import load, xla
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.storage.bundle.reader import Bundle
from tests.pipeline import convert_directly

IDS = np.arange(3, 19)[None]


@pytest.fixture
def copy(llama_bundle, tmp_path):
    return shutil.copytree(llama_bundle, tmp_path / "moved")


@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_stored_executables_give_transformers_logits_with_no_compiling(
    store, llama, tmp_path, monkeypatch
):
    convert_directly(llama, tmp_path / "b", seq_len=16, store=store, dtype="f32")
    monkeypatch.delattr(xla, "compile_and_load")
    monkeypatch.delattr(Bundle, "program")
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    loaded = load(tmp_path / "b")
    theirs = model(torch.tensor(IDS)).logits.detach()
    np.testing.assert_allclose(loaded(input_ids=IDS)["logits"], theirs, atol=1e-4)
    assert len(loaded.executables.in_use) == 3


@pytest.mark.parametrize("folder", ["executables/cpu", "weights"])
def test_damaged_file_is_refused_before_it_is_used(folder, copy):
    path = max((copy / folder).iterdir(), key=lambda path: path.stat().st_size)
    data = path.read_bytes()
    path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    with pytest.raises(IntegrityError, match=path.name):
        load(copy)(input_ids=IDS)


def test_untrusted_bundle_runs_without_its_executables(copy, llama_bundle):
    shutil.rmtree(copy / "executables")
    ours, theirs = load(copy, executables=False)(input_ids=IDS), load(llama_bundle)(input_ids=IDS)
    np.testing.assert_array_equal(ours["logits"], theirs["logits"])


@pytest.mark.parametrize("change", [{"versions": {"jaxlib": "0.1"}}, {"features": ("avx9000",)}])
def test_executable_for_another_machine_is_replaced_and_says_so(change, copy, monkeypatch):
    manifest = Bundle.open(copy).manifest
    foreign = [
        e.model_copy(update={"build": e.build.model_copy(update=change)})
        for e in manifest.executables
    ]
    (copy / "manifest.json").write_bytes(
        manifest.model_copy(update={"executables": tuple(foreign)}).encode()
    )
    said = []
    monkeypatch.setattr("hloflow.runtime.hosting.logger.warning", lambda *words: said.append(words))
    loaded = load(copy)
    assert loaded(input_ids=IDS)["logits"].shape == (1, 16, 96)
    assert not loaded.executables.in_use and len(said) == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "input_ids is missing"),
        ({"input_id": IDS}, "Did you mean input_ids"),
        ({"input_ids": np.zeros((1, 17), int)}, r"--seq-len"),
        ({"input_ids": IDS + 0.5}, "would change"),
        ({"input_ids": IDS + 90}, "between 0 and 95"),
        ({"input_ids": IDS.astype(str)}, "must be int64"),
    ],
)
def test_wrong_inputs_are_explained(inputs, message, llama_bundle):
    with pytest.raises(InputError, match=message):
        load(llama_bundle)(**inputs)


def test_validating_a_bundle_needs_no_prefect_dask_or_torch(llama_bundle):
    script = (
        "import sys; from hloflow.cli.main import main\n"
        "sys.modules.update(dict.fromkeys("
        "['prefect', 'dask', 'distributed', 'torch', 'transformers', 'safetensors', 'httpx']))\n"
        "sys.exit(main(['validate', sys.argv[1], '--target', 'cpu']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, llama_bundle], capture_output=True, text=True
    )
    assert (done.returncode, re.sub("(?m)^validate: .*\n", "", done.stderr)) == (0, "")
    assert "6 stored ones ran" in done.stdout
