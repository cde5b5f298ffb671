PYTHON ?= python3
BIN := .venv/bin
BUILT := .venv/.built
INSTALLED := .venv/.installed
# Installing compiles the kernels, so it runs again when they change.
RECIPE := pyproject.toml setup.py requirements-dev.txt $(wildcard src/thinwire/kernels/csrc/*)
# Environments of their own. uv picks lowest versions, which pip cannot, and finds or fetches a Python.
LOWEST ?= .venv-lowest
NEWER ?= .venv-newer
NEWER_PYTHON ?= >=3.13
UV := .venv-uv/bin/uv
# The tests of a file share finished runs, so each file stays on one worker.
TESTS ?= -n 2 --dist loadfile -m "not slow and not install"
# Without cached bytecode, every process that a test starts compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-quick test test-slow test-install test-lowest test-newer-python docs lint format install install-peers

demo: $(BUILT)
	rm -rf runs/demo
	$(BIN)/thinwire train --out runs/demo
	$(BIN)/thinwire sample runs/demo --prompt "The class"

test-quick: $(INSTALLED)
	$(BIN)/pytest $(TESTS) --quick

test: $(INSTALLED)
	$(BIN)/pytest $(TESTS)

# One at a time: each keeps all cores busy, and a starved worker would be taken for a frozen one.
test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

test-install: $(INSTALLED)
	$(BIN)/pytest -m install

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest $(TESTS)

test-newer-python: $(NEWER)/.installed
	$(NEWER)/bin/pytest $(TESTS)

# The manual, in build/site. A broken link or a wrong docstring fails the build.
docs: $(INSTALLED)
	$(BIN)/mkdocs build

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

install: $(INSTALLED)

install-peers: $(INSTALLED)
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet -r benchmarks/requirements.txt

# The package alone.
$(BUILT): $(RECIPE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

$(INSTALLED): $(BUILT)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

# The lowest Python, and the lowest version of each dependency and extra, that pyproject.toml allows.
$(LOWEST)/.installed: $(RECIPE) | $(UV)
	$(UV) venv --quiet --clear --python $$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml) $(LOWEST)
	sed -n '/^# Tools/,$$p' requirements-dev.txt | $(UV) pip install --python $(LOWEST) --resolution lowest-direct \
		--requirement - --requirement pyproject.toml --all-extras --editable .
	touch $@

$(NEWER)/.installed: $(RECIPE) | $(UV)
	$(UV) venv --quiet --clear --python '$(NEWER_PYTHON)' $(NEWER)
	$(UV) pip install --quiet --python $(NEWER) --requirement requirements-dev.txt --editable .
	touch $@
