PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda:0
LOWEST := .cache/lowest
export ORT_DISABLE_TELEMETRY := 1
# Each test process would otherwise compile the source and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest test-external test-gpu test-operators simulate fuzz soak churn coverage lint docs hooks

demo: .venv/.installed
	$(BIN)/inferlane demo

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q -n 3 --dist worksteal

test-external: .venv/.installed-external
	$(BIN)/pytest -q -m external

test-gpu: .venv/.installed-external
	INFERLANE_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.gpu --device $(DEVICE)

test-operators: .venv/.installed-dev
	INFERLANE_ALL_OPERATORS=1 $(BIN)/pytest -q -n 2 tests/integration/test_operators.py

simulate: .venv/.installed-dev
	$(BIN)/python -m tests.simulation

fuzz: .venv/.installed-dev
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e '.[fuzz]'
	mkdir -p .cache/fuzz
	$(BIN)/python -m tests.fuzz.decode -max_total_time=600 -artifact_prefix=.cache/fuzz/

soak: .venv/.installed-dev
	$(BIN)/python -m benchmarks.soak

churn: .venv/.installed-dev
	$(BIN)/python -m benchmarks.churn

coverage: .venv/.installed-dev
	rm -rf .cache/coverage
	$(BIN)/coverage run -m pytest -q -n 2
	$(BIN)/coverage combine -q
	$(BIN)/coverage html -q
	$(BIN)/coverage report

# Zensical treats the .cache beside its configuration as its own, and may empty it. So it works on a copy.
docs: .venv/.installed-docs
	rm -rf .cache/docs
	mkdir -p .cache/docs
	cp -r docs scripts/site.yml .cache/docs
	PATH="$(CURDIR)/$(BIN):$$PATH" zensical build --strict -f .cache/docs/site.yml

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: .venv/.installed-dev
	$(BIN)/pre-commit install

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed

.venv/.installed-docs: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e '.[docs]'
	touch $@

.venv/.installed-external: .venv/.installed-dev
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e '.[dev,external]'
	touch $@

$(LOWEST)/.installed: pyproject.toml constraints.txt scripts/lowest_versions.py | .venv/.installed-dev
	$(PYTHON) -m venv --clear $(LOWEST)
	$(BIN)/python scripts/lowest_versions.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install -q --disable-pip-version-check -c $(LOWEST)/constraints.txt -e '.[test]'
	touch $@
