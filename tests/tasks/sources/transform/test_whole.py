"""Files that have their full length before they have all their bytes."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.tensors.holes import HoleChecked, hole_at_the_end
from hloflow.storage.tensors.packed import as_parts
from hloflow.tasks.operations.batch.agenda import settle
from hloflow.tasks.operations.batch.jobs import BatchJob
from hloflow.tasks.sources.transform.pipeline import read_model
from tests.pipeline import convert_directly, job_for
from tests.tasks.sources.read.huggingface.running import edit_weights

SHORT = {"forward_only": True, "seq_len": 8}
FIXTURES = os.path.join(os.path.dirname(__file__), "../../..", "fixtures", "quantised")


def blank(path, start, stop=1.0):
    content = bytearray(path.read_bytes())
    first, last = (int(share * len(content)) for share in (start, stop))
    content[first:last] = bytes(last - first)
    path.write_bytes(content)


def stream(source, **options):
    for tensor in as_parts(read_model(job_for(source, **SHORT, **options)).weights).values():
        tensor.checksum()


@pytest.mark.parametrize("span", [(0.75,), (0.2,), (0.97,), (0.9995,), (0.31, 0.34), (0.5, 0.7)])
def test_a_file_with_a_hole_is_refused(llama, span):
    blank(llama / "model.safetensors", *span)
    with pytest.raises(
        InputError, match=r"(?s)safetensors looks only partly written.*--allow zeros"
    ):
        stream(llama)
    stream(llama, allow="zeros")


@pytest.mark.parametrize("name", ["gptq", "nvfp4"])
def test_a_hole_among_codes_is_refused(tmp_path, name):
    folder = shutil.copytree(os.path.join(FIXTURES, name), tmp_path / name)
    blank(folder / "model.safetensors", *{"gptq": (0.2, 0.25), "nvfp4": (0.8, 0.85)}[name])
    with pytest.raises(InputError, match="only partly written"):
        stream(folder)


def test_a_hole_in_a_pickle_is_refused(llama):
    weights = {name: torch.tensor(t.read()) for name, t in open_checkpoint(str(llama)).items()}
    (llama / "model.safetensors").unlink()
    torch.save(weights, path := llama / "pytorch_model.bin")
    start = path.read_bytes().index(weights["lm_head.weight"].numpy().tobytes()) + 1000
    blank(path, start / path.stat().st_size, (start + 4096) / path.stat().st_size)
    with pytest.raises(InputError, match=r"only partly written: lm_head\.weight"):
        stream(llama)


def test_a_batch_waits_for_the_file_and_then_has_work_to_do(llama, tmp_path):
    whole = (path := llama / "model.safetensors").read_bytes()
    entry = BatchJob("jobs.toml", str(llama), str(tmp_path / "b"), Options(), from_glob=True)
    for start in (0.75, 0):
        blank(path, start)
        assert settle(entry).status == "waiting"
    path.write_bytes(whole)
    assert settle(entry) is None


@pytest.mark.slow
def test_a_model_that_ignores_its_input_is_published_only_if_that_is_meant(llama, tmp_path):
    edit_weights(llama, lambda own: own | {"model.norm.weight": torch.zeros(32)})
    with pytest.raises(ValidationError, match="the same logits for every input"):
        convert_directly(llama, tmp_path / "b", **SHORT)
    summary = convert_directly(llama, tmp_path / "b", allow="zeros", **SHORT)
    assert summary.validation.status == "passed"


def meant_zeros():
    random = np.random.default_rng(0)
    dense, rows, columns = random.normal(size=(96, 64)), np.arange(96)[:, None], np.arange(64)
    angles = rows / 1e4 ** (columns[:32] / 32)
    return {
        "padded": dense * (rows < 80),
        "pruned_heads": dense * (rows // 16 % 2 == 0) * (columns < 48),
        "pruned_columns": dense * (rows < 50) * (columns < 60),
        "sparse_with_dead_rows": dense * (random.random(dense.shape) < 0.3) * (rows % 24 < 20),
        "block_sparse": dense
        * np.kron(random.random((12, 8)) < 0.7, np.ones((8, 8)))
        * (rows < 64),
        "triangular": np.triu(dense),
        "lower_triangular": np.tril(dense.T, -8),
        "sinusoids": np.hstack([np.sin(angles), np.cos(angles)]) * (rows != 1),
        "inflated_filters": dense.reshape(16, 24, 4, 4) * (np.arange(24) < 3)[:, None, None],
        "new_head": dense * 0,
        "lora_B": dense * 0,
        "padded_bias": dense[0] * (columns < 40),
    }


@pytest.mark.parametrize("name", meant_zeros())
@pytest.mark.parametrize(
    "last", [{}, {"z.bias": np.zeros(64), "z.lora_B.weight": np.zeros((64, 4))}]
)
def test_zeros_that_follow_the_models_shapes_are_no_hole(tmp_path, name, last):
    tensors = {"a": np.ones((4, 64)), name: meant_zeros()[name] + 0.0, **last}
    save_file({key: np.ascontiguousarray(t, "f4") for key, t in tensors.items()}, tmp_path / "m")
    stored = open_checkpoint(str(tmp_path / "m"))
    assert hole_at_the_end(stored) is None
    watched = HoleChecked("float32", stored[name].shape, stored[name], name, "")
    np.testing.assert_array_equal(watched.read(), tensors[name].astype("f4"))
