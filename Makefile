PYTHON ?= python3
BIN := .venv/bin
LAYERS := cli flows tasks runtime ir storage spec

.PHONY: lint

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/src/hloflow && for layer in $(LAYERS); do ln -sfn ../../../$$layer build/src/hloflow/$$layer; done
	$(BIN)/mypy $(LAYERS:%=-p hloflow.%)
