from __future__ import annotations

import pytest
import torch

from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints.torch import read_torch_file
from hloflow.storage.fs import files

both_formats = pytest.mark.parametrize("zipped", [True, False])


def save(state, path, zipped):
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    return files.require(str(path))


@both_formats
def test_views_and_types_are_read_as_pytorch_holds_them(tmp_path, zipped):
    matrix = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.BatchNorm1d(3).state_dict()
    state.update(
        matrix=matrix,
        tied=matrix,
        rows=matrix[1:3],
        columns=matrix[:, 1::2],
        transposed=matrix.bfloat16().T,
        expanded=torch.arange(3).expand(2, 3),
        parameter=torch.nn.Parameter(matrix.half()),
        flags=matrix > 5,
        empty=torch.empty(0, 3),
    )
    tensors = read_torch_file(save(state, tmp_path / "weights.bin", zipped))
    assert tensors["tied"] == tensors["matrix"]
    for name, expected in state.items():
        assert f"torch.{tensors[name].dtype}" == str(expected.dtype)
        assert tensors[name].read().astype("f8").tolist() == expected.double().tolist()


@both_formats
def test_a_pickle_that_would_run_code_is_refused(tmp_path, zipped):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="more than tensors"):
        read_torch_file(save({"a": Payload()}, tmp_path / "weights.bin", zipped))
    assert not (tmp_path / "ran").exists()


@both_formats
@pytest.mark.parametrize("kept", [0, 20, -30])
def test_a_cut_off_file_is_refused(tmp_path, zipped, kept):
    path = tmp_path / "weights.bin"
    save({"a": torch.ones(100)}, path, zipped)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="truncated"):
        read_torch_file(files.require(str(path)))


def test_a_trainers_checkpoint_is_refused(tmp_path):
    with pytest.raises(InputError, match="isn't a state dict"):
        read_torch_file(save({"model": {"a": torch.ones(1)}}, tmp_path / "weights.bin", True))
