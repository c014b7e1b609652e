import pytest

from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tokenizer import save_tokenizer


@pytest.fixture(scope="session")
def chat_source(tmp_path_factory):
    """A LLaMA in f32, with a chat template. Tests must not change it."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("chat"), layers=1, max_position_embeddings=96)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def chat_bundle(chat_source, tmp_path_factory):
    """Its bundle, for one row and for four. Tests must not change it."""
    dest = tmp_path_factory.mktemp("chat-bundle") / "chat"
    convert_directly(chat_source, dest, batch=[1, 4])
    return dest
