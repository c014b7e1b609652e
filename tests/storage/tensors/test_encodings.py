"""Hexadecimal text decodes as Python's own decoder has it."""

from __future__ import annotations

import string
from pathlib import Path

import pytest

from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.storage.tensors.encodings import HexTensor


def test_only_hexadecimal_digits_are_accepted(tmp_path: Path) -> None:
    (tmp_path / "text").write_bytes(b"".join(b"7%c%cf" % (code, code) for code in range(256)))
    file = files.require(str(tmp_path / "text"))
    for code in range(256):
        tensor = HexTensor("uint8", (2,), file, 4 * code)
        if chr(code) in string.hexdigits:
            assert tensor.read().tobytes() == bytes.fromhex(f"7{code:c}{code:c}f")
        else:
            with pytest.raises(InputError, match=f"damaged at byte {4 * code + 1}:"):
                tensor.read()


def test_rows_of_a_tensor_longer_than_a_chunk_are_decoded(tmp_path: Path) -> None:
    data = bytes(range(251)) * 20_000
    (tmp_path / "text").write_text(data.hex())
    tensor = HexTensor("uint8", (20_000, 251), files.require(str(tmp_path / "text")), 0)
    assert tensor.rows(3, 19_999).read().tobytes() == data[3 * 251 : -251]
