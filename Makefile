PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder --durations=25
SOURCE_FOLDERS := $(shell find api cli core pipelines serving store training -type d -not -name __pycache__)

.PHONY: demo test test-slow lint docs

demo: $(VENV)/.linked
	$(BIN)/eigenslide demo
	@echo "To run these, first: source $(BIN)/activate"

test: $(VENV)/.dev $(VENV)/.linked
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev $(VENV)/.linked
	$(PYTEST) -m slow

lint: $(VENV)/.dev $(VENV)/.linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/.linked
	$(BIN)/python docs/make_reference.py > docs/reference.md

# Python compiles the few modules that are used, where pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE

# A strict editable install is a tree of links, which mypy and import-linter can follow.
INSTALL := $(BIN)/pip install --quiet --no-compile --config-settings editable_mode=strict --editable

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# A folder's time changes when a file is added to it, and a new file needs a new link.
$(VENV)/.linked: pyproject.toml $(SOURCE_FOLDERS) | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.linked
