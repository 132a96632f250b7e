PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-packages lint install

# Trains on this Python's standard library. Run again, it resumes; remove runs/demo to start over.
demo: .venv/installed
	$(BIN)/selftaught fit --config curriculum --run_dir $(DEMO)
	$(BIN)/selftaught test --run_dir $(DEMO)
	$(BIN)/selftaught predict --run_dir $(DEMO) --data.prompt 'def parse(self, '

test:
	@$(MAKE) --no-print-directory --jobs 2 lint test-packages
	$(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy -p selftaught

test-packages: | $(BIN)/pip
	@sh scripts/system-packages.sh "$(PYTHON)" tests

install: .venv/installed

$(BIN)/pip:
	@sh scripts/system-packages.sh "$(PYTHON)"
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing selftaught and its dependencies into .venv; this takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing selftaught and its test tools into .venv; this takes a few minutes."
	$(INSTALL) '.[dev]'
	@touch $@ .venv/installed
