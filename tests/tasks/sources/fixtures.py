"""Fixtures for the tests that read a checkpoint. Their folders' `conftest.py` import them."""

from __future__ import annotations

import shutil
from pathlib import Path

import pytest
import torch

from tests.checkpoints import tiny_checkpoint


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, and on a busy machine lose a great deal."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def export_cache(tmp_path_factory) -> Path:
    """Shared, so that checkpoints of one shape are exported once."""
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="session")
def clean_llama(tmp_path_factory) -> Path:
    return tiny_checkpoint(tmp_path_factory.mktemp("clean"), layers=2)


@pytest.fixture
def llama(clean_llama, tmp_path) -> Path:
    """A copy for a test to alter."""
    return shutil.copytree(clean_llama, tmp_path / "llama")
