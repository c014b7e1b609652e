PYTHON ?= python3
BIN := .venv/bin
LAYERS := cli flows tasks runtime ir storage spec
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadgroup
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-all setup lint

demo: .venv/has-torch .venv/has-compilers
	@$(BIN)/python examples/demo.py $(DEMO_MODEL) out/smollm2

test: .venv/has-test .venv/has-compilers
	@$(BIN)/python -m compileall -q $(LAYERS) # The tests start hundreds of processes.
	$(PYTEST) -m "not slow"

test-all: setup
	$(PYTEST)

setup: .venv/has-test .venv/has-compilers .venv/has-lint .venv/has-all .venv/has-slow

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy can't follow the package-dir mapping, so it gets the layers as links.
	@mkdir -p build/src/hloflow
	@for layer in $(LAYERS); do ln -sfn ../../../$$layer build/src/hloflow/$$layer; done
	$(BIN)/mypy --strict $(LAYERS:%=-p hloflow.%)
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hloflow needs Python 3.11: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	@touch $@

# Not every platform or package index has these. The demo and the tests skip their targets.
.venv/has-compilers: pyproject.toml constraints.txt | $(BIN)/python
	@for extra in tpu cuda; do \
	  echo "Installing the $$extra compiler"; \
	  $(INSTALL) --editable ".[$$extra]" || \
	    echo "pip couldn't get the $$extra compiler, so its targets are skipped. To try again: rm $@"; \
	done
	@touch $@

docs/manifest.schema.json: $(wildcard spec/*.py) | .venv/has-test
	$(BIN)/python -c 'import json, hloflow.spec.manifest as m; print(json.dumps(m.Manifest.model_json_schema(), indent=1))' > $@
