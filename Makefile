# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: test check opinfo demo lint format setup

test: $(READY)
	$(BIN)/pytest $(ARGS)

# Every op of our own plugins against dense torch. It takes minutes, so `make test` leaves it out.
check: $(READY)
	$(BIN)/shardplug check ops $(ARGS)

opinfo: $(READY)
	$(BIN)/python -m tests.opinfo $(ARGS)

demo: $(READY)
	$(BIN)/shardplug run -n 2 examples/generate.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=plugins/example $(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

setup: $(READY)

# An editable install also compiles the C extension, so it runs again when that changes.
$(READY): pyproject.toml constraints.txt hatch_build.py $(wildcard plugins/shm/*/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --disable-pip-version-check --quiet -c constraints.txt -e ".[dev]"
	touch $@
