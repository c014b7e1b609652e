"""What the README and the docs show is what the product does."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import typer

from hloflow.cli.commands import _prepared, app
from hloflow.runtime.targets.target import TARGETS
from hloflow.spec.manifest import Manifest
from tests.paths import BUNDLES, ROOT, TUTORIAL

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEMA = ROOT / "docs" / "manifest.schema.json"

# The reader's own files, hosts and devices, and a server, which the tests of flows start.
NOT_HERE = re.compile(
    r"s3://|/shared/|bundles/run-7|\./[\w-]+|llama-2-70b|hloflow serve|(?<!/)smollm2\b"
)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page, starts="hloflow "):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith(starts)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    known = typer.main.get_command(app).commands
    for line in commands(page):
        name, *words = _prepared(shlex.split(line.partition(" || ")[0], comments=True)[1:])
        known[name].make_context(name, words)
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], path


def test_each_written_page_is_short():
    words = {page.name: len(page.read_text().replace("|", " ").split()) for page in PAGES}
    assert {n for n, count in words.items() if count > 1600} <= {"architectures.md", "reference.md"}


def test_pages_that_the_code_names_exist():
    folders = "cli flows tasks runtime ir storage spec scripts infra examples"
    words = ["grep", "-rIoh", r"docs/[a-z-]*\.md", *folders.split(), "pyproject.toml"]
    named = set(subprocess.check_output(words, cwd=ROOT, text=True).split())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_command_and_page_is_listed():
    listed = (ROOT / "docs" / "interfaces.md").read_text()
    assert [n for n in typer.main.get_command(app).commands if f" `{n}" not in listed] == []
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []


def test_json_schema_is_the_manifests(llama_bundle):
    """To renew it: `make docs/manifest.schema.json`."""
    schema = json.loads(SCHEMA.read_text())
    assert schema == Manifest.model_json_schema()
    jsonschema.validate(json.loads((llama_bundle / "manifest.json").read_text()), schema)


def test_reference_is_the_codes():
    """To renew it: `make docs/reference.md`."""
    made = subprocess.check_output([sys.executable, ROOT / "scripts/reference.py"], text=True)
    assert (ROOT / "docs/reference.md").read_text() == made
    layers = ("cli", "flows", "tasks", "runtime", "ir", "storage", "spec")
    code = "".join(path.read_text() for layer in layers for path in (ROOT / layer).rglob("*.py"))
    assert set(re.findall(r"HLOFLOW_\w+", code)) == set(re.findall(r"HLOFLOW_\w+", made))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["v5-experts", "v4-stacked", "v1-safetensors", "v3-packed", "mlp_bundle", "long_bundle"]
)
def test_stock_tools_run_a_bundle_as_its_page_shows(name, tmp_path, monkeypatch, request):
    bundle = request.getfixturevalue(name) if name.endswith("_bundle") else BUNDLES / name
    shutil.copytree(bundle, tmp_path / "out" / "mlp")
    monkeypatch.chdir(tmp_path)
    [code], names = blocks(ROOT / "docs" / "bundle.md", "python"), {}
    assert "hloflow" not in code
    exec(code, names)
    half = names["manifest"]["validation"]["precision"]
    assert max(names["errors"].values()) < (0.03 if half else 1e-4)


@pytest.mark.slow
def test_the_readme_runs_as_it_is_shown(tmp_path):
    assert run_as_shown(PAGES[:1], tmp_path) == len(commands(PAGES[0])) + 1


@pytest.mark.slow
@pytest.mark.xdist_group("flows")
def test_commands_and_python_run_as_they_are_shown(tmp_path):
    assert run_as_shown([page for page in PAGES if page != TUTORIAL], tmp_path) > 15


def run_as_shown(pages, tmp_path):
    """Run the pages' commands and Python, and give their number."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shown = {}
    for page in pages:
        lines = commands(page, ("hloflow ", "python examples/"))
        shown |= {line: shlex.split(line, comments=True) for line in lines}
        shown |= {code: [sys.executable, "-c", code] for code in blocks(page, "python")}
    runnable = [words for text, words in shown.items() if not NOT_HERE.search(text)]
    absent = {name for name, target in TARGETS.items() if not target.installed}
    left_out = [shlex.join(words) for words in runnable if absent.intersection(words)]
    runnable = [words for words in runnable if absent.isdisjoint(words)]
    for words in sorted(runnable, key=lambda w: (w[0] != "python", w[1] != "convert")):
        done = subprocess.run(
            words, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, (words, done.stderr[-2000:])
    if left_out:
        pytest.skip(f"the rest ran, but there is no compiler for: {'; '.join(left_out)}")
    return len(runnable)
