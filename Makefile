PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-external lint

demo: .venv/.installed
	$(BIN)/inferlane demo

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2

test-external: .venv/.installed-external
	$(BIN)/pytest -q -m external

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed

.venv/.installed-external: .venv/.installed-dev
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e '.[dev,external]'
	touch $@
