import pytest

from examples import flax_llama
from tests.pipeline import convert_directly


@pytest.fixture(scope="session")
def flax(tmp_path_factory):
    """What the example writes. Tests must not change it."""
    folder = tmp_path_factory.mktemp("flax")
    flax_llama.export(folder / "exports")
    flax_llama.save(folder, 0)
    return folder


@pytest.fixture(scope="session")
def flax_bundle(flax):
    convert_directly(flax / "exports", flax / "b", checkpoint=flax / "step-0", size=["b=3", "t=8"])
    return flax / "b"
