import pytest

from tests import exports
from tests.pipeline import convert_directly


@pytest.fixture(scope="session")
def transformer(tmp_path_factory):
    """The bundle of a small JAX transformer, scanned over stacked weights."""
    folder = tmp_path_factory.mktemp("transformer")
    function = exports.closed_over(exports.scanned_transformer, exports.parameters())
    source = exports.write_module(folder / "m", function, exports.IDS, kind="text")
    convert_directly(source, folder / "bundle")
    return folder / "bundle"


@pytest.fixture(scope="session")
def logits():
    """What JAX itself gives for it, on `exports.IDS`."""
    return exports.transformer(exports.parameters(), exports.IDS)["logits"]


@pytest.fixture
def bundle_of(tmp_path):
    def convert(text, **options):
        (tmp_path / "source.mlir").write_text(text)
        convert_directly(tmp_path / "source.mlir", tmp_path / "bundle", **options)
        return tmp_path / "bundle"

    return convert
