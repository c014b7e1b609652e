PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each Python has its own tested set of versions. 3.11's is the oldest.
VERSION := $(shell $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
CONSTRAINTS := $(firstword $(wildcard constraints-$(VERSION).txt) constraints.txt)
COMPILERS := tpu $(if $(filter 3.11,$(VERSION)),cuda,cuda13)
LAYERS := cli flows tasks runtime ir storage spec
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadgroup
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
CROSS_SECTION := tests/ir tests/test_released_bundles.py tests/test_other_versions.py \
  tests/runtime/test_effects.py tests/storage/checkpoints/test_table.py tests/flows/test_convert.py \
  tests/flows/test_keys.py \
  tests/tasks/sources/read/stablehlo/test_file_kinds.py tests/tasks/sources/read/torch/test_lowering.py

.PHONY: demo test test-docs test-all cross-section device-wheels setup lint

demo: $(VENV)/has-torch $(VENV)/has-compilers
	@$(BIN)/python examples/demo.py $(DEMO_MODEL) out/smollm2

test: $(VENV)/has-test $(VENV)/has-compilers
	@$(BIN)/python -m compileall -q $(LAYERS) # The tests start hundreds of processes.
	$(PYTEST) -m "not slow"

test-docs: $(VENV)/has-test
	$(PYTEST) tests/test_tutorial.py::test_tutorial_runs_as_it_is_shown \
	  tests/test_docs.py::test_the_readme_runs_as_it_is_shown \
	  tests/test_docs.py::test_stock_tools_run_a_bundle_as_its_page_shows

test-all: setup
	$(PYTEST)

# A little of all that a new Python or JAX is likely to break. With OTHER_PYTHON, the Python of
# another set's environment, bundles are also passed between the two.
cross-section: $(VENV)/has-test
	$(PYTEST) -m "not slow" $(CROSS_SECTION)

# What scripts/device_check needs on a machine that has JAX and PyTorch, and no network.
DEVICE_PYTHON ?= 3.12
device-wheels: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --only-binary=:all: --python-version $(DEVICE_PYTHON) \
	  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
	  --constraint $(firstword $(wildcard constraints-$(DEVICE_PYTHON).txt) constraints.txt) \
	  --requirement scripts/device_check/requirements.txt --dest wheels

setup: $(VENV)/has-test $(VENV)/has-compilers $(VENV)/has-lint $(VENV)/has-all $(VENV)/has-slow

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy can't follow the package-dir mapping, so it gets the layers as links.
	@mkdir -p build/src/hloflow
	@for layer in $(LAYERS); do ln -sfn ../../../$$layer build/src/hloflow/$$layer; done
	$(BIN)/mypy --strict $(LAYERS:%=-p hloflow.%)
	$(BIN)/lint-imports
	@echo "Tests share helper modules, and don't import each other or a conftest"
	@! grep -rnE --include='*.py' '^ *(from|import) (tests|\.)[a-z_0-9.]*( import .*)?\b(test_|conftest)' tests benchmarks scripts

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and "hloflow needs Python 3.11 to 3.13: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	@touch $@

# Not every platform or package index has these. The demo and the tests skip their targets.
$(VENV)/has-compilers: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	@for extra in $(COMPILERS); do \
	  echo "Installing the $$extra compiler"; \
	  $(INSTALL) --editable ".[$$extra]" || \
	    echo "pip couldn't get the $$extra compiler, so its targets are skipped. To try again: rm $@"; \
	done
	@touch $@

docs/manifest.schema.json: $(wildcard spec/*.py) | $(VENV)/has-test
	$(BIN)/python -c 'import json, hloflow.spec.manifest as m; print(json.dumps(m.Manifest.model_json_schema(), indent=1))' > $@

docs/reference.md: scripts/reference.py $(wildcard cli/*.py spec/*.py) | $(VENV)/has-test
	$(BIN)/python $< > $@
