"""`hloflow-runtime`, which is all that a serving machine installs."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest

from hloflow.runtime import load
from tests.checkpoints import tiny_checkpoint
from tests.paths import ROOT
from tests.pipeline import convert_directly
from tests.tokenizer import save_tokenizer

FOLDER = "distributions/runtime"


def test_it_asks_for_the_same_versions_as_hloflow():
    whole, part = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", FOLDER)
    )
    extras = whole["optional-dependencies"]
    assert set(part["dependencies"]) <= {*whole["dependencies"], *extras["generate"]}
    assert all(part["optional-dependencies"][n] == extras[n] for n in ("s3", "gcs", "azure"))
    assert part["optional-dependencies"]["endpoint"] == extras["endpoint"][1:]
    assert all(part[key] == whole[key] for key in ("version", "requires-python", "scripts"))


def test_its_commands_import_no_layer_that_it_lacks():
    code = (
        "import sys; sys.modules['hloflow.tasks'] = sys.modules['hloflow.flows'] = None\n"
        "from hloflow.cli.main import main\n"
        "import hloflow.runtime.endpoint.server\n"
        "names = ('inspect', 'verify', 'validate')\n"
        "lines = [['--version'], ['targets'], ['cache'], *([n, sys.argv[1]] for n in names)]\n"
        "assert [words for words in lines if main(words)] == []"
    )
    bundle = ROOT / "tests" / "bundles" / "v1-zarr"
    done = subprocess.run([sys.executable, "-c", code, bundle], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_alone_in_an_empty_environment_it_generates_text(origin, example, tmp_path):
    source = tiny_checkpoint(tmp_path / "m", layers=1)
    save_tokenizer(source)
    convert_directly(source, tmp_path / "b", seq_len=16, store="zarr")
    expected = "".join(load(tmp_path / "b").generate("abc", 4, chat=True))

    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    package = f"git+file://{tmp_path}/clone#subdirectory={FOLDER}"
    if origin == "wheel":
        build = [sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "clone" / FOLDER]
        subprocess.run(build, check=True)
        package = next(tmp_path.glob("*.whl"))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", package], check=True)
    shutil.rmtree(tmp_path / "clone")
    installed = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*")}
    assert "jaxlib" in installed and not installed & {"prefect", "dask", "torch", "transformers"}

    def hloflow(*words):
        command = [tmp_path / "env/bin/hloflow", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    made = hloflow("generate", "b", "--chat", "--prompt", "abc", "--max-new-tokens", "4", "--json")
    assert json.loads(made.stdout)["text"] == expected
    assert [hloflow(name, "b").returncode for name in ("inspect", "verify", "validate")] == [0] * 3
    assert "hloflow-runtime" in hloflow("--version").stdout
    refused = hloflow("convert", example, "out")
    assert refused.returncode == 2 and "Traceback" not in refused.stderr
    assert "only hloflow-runtime is installed" in refused.stderr
