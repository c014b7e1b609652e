import json
import os
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from tests.checkpoints import tiny_checkpoint
from tests.paths import ROOT
from tests.pipeline import convert_directly

os.environ.update(
    JAX_PLATFORMS="cpu",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="3",
)
os.environ.pop("PREFECT_API_URL", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These bundles are slow to make, so only one worker makes each."""
    for item in items:
        if "long_bundle" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("long"))
        elif "chat_bundle" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("chat"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["HLOFLOW_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(scope="session", autouse=True)
def prefect_logging(private_cache):
    """Prefect's first import closes every log handler. Under `capfd`, that closes pytest's file."""
    import prefect.main  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def modules_hold_their_constants():
    """For the modules that tests lower themselves. The product's child processes aren't told."""
    import jax

    if "jax_embedded_constants_max_bytes" in jax.config.values:
        jax.config.update("jax_embedded_constants_max_bytes", -1)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOFLOW_CACHE_DIR", str(tmp_path / "empty-cache"))
    return tmp_path / "empty-cache"


@pytest.fixture
def in_this_process(monkeypatch):
    """Steps run here and not in a child process, so that a test's patches reach them."""
    monkeypatch.setattr(
        "hloflow.tasks.base.process.child.call", lambda function, *given, **_: function(*given)
    )


@pytest.fixture
def as_on_a_gpu(monkeypatch, empty_cache):
    """Loads a bundle on the CPU with a GPU's rewrites, and a GPU's executable for each stage."""
    from hloflow.runtime import load
    from hloflow.runtime.xla import compiler

    def loaded(bundle):
        made = load(bundle, executables=False)
        made.loads_each_stage = True
        return made

    speed_up = compiler._speed_up
    monkeypatch.setattr(compiler, "_speed_up", lambda module, _: speed_up(module, "cuda"))
    return loaded


@pytest.fixture
def spans_of(monkeypatch):
    """Sets the most bytes in a span of validation, which only the driver needs to know."""
    name = "hloflow.tasks.steps.plan.coverage.span_bytes"
    return lambda size: monkeypatch.setattr(name, lambda total: size)


@pytest.fixture(scope="session")
def example():
    return ROOT / "examples" / "mlp.mlir"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny bf16 checkpoint. Tests must not change it."""
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), dtype="bfloat16")


@pytest.fixture(scope="session")
def llama_bundle(llama, tmp_path_factory):
    """Its bundle, for 16 tokens. Tests must not change it."""
    dest = tmp_path_factory.mktemp("llama-bundle") / "bundle"
    convert_directly(llama, dest, seq_len=16)
    return dest


@pytest.fixture(scope="session")
def long_source(tmp_path_factory):
    """Its window of 1,100 tokens changes nothing in a short text. Tests must not change it."""
    from tests.tokenizer import save_tokenizer

    config = {"max_position_embeddings": 4096, "sliding_window": 1100}
    folder = tiny_checkpoint(tmp_path_factory.mktemp("long"), "mistral", layers=3, **config)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def long_bundle(long_source, tmp_path_factory):
    """Its bundle, with the default context. Tests must not change it."""
    dest = tmp_path_factory.mktemp("long-bundle") / "bundle"
    convert_directly(long_source, dest)
    return dest


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def hloflow(capfd):
    """The command line, in this process."""
    from hloflow.cli.main import main

    def run(*words):
        capfd.readouterr()
        code = main([str(word) for word in words])
        return Outcome(code, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def command():
    """The installed command, for tests that need a process of its own."""
    return [sys.executable, "-m", "hloflow.cli"]


@pytest.fixture(scope="session")
def s3_server():
    from tests.s3 import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A real S3 server on loopback, with a new bucket at `s3.url`."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.new_bucket()
    return s3_server


@pytest.fixture(scope="session")
def mlp_bundle(example, tmp_path_factory):
    """Tests must not change it."""
    dest = tmp_path_factory.mktemp("mlp-bundle") / "bundle"
    convert_directly(example, dest)
    return dest


@pytest.fixture
def shelf(request, mlp_bundle, tmp_path):
    """An empty folder for bundles. It is in a bucket for a test that is given the param "s3"."""
    from tests.series import Shelf

    remote = getattr(request, "param", "") == "s3"
    return Shelf(f"{request.getfixturevalue('s3').url if remote else tmp_path}/run", mlp_bundle)


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    from tests.series import make_keys

    folder = tmp_path_factory.mktemp("keys")
    return {name: make_keys(folder / name) for name in ("ours", "theirs")}


@pytest.fixture(scope="session")
def signed_original(example, keys, tmp_path_factory):
    """Tests must not change it."""
    dest = tmp_path_factory.mktemp("signed") / "bundle"
    convert_directly(example, dest, sign=keys["ours"].private)
    return dest
