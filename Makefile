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
ISOLATED := .venv-isolated
# One more than a small machine's two cores, since many tests wait for timeouts.
WORKERS ?= 3
TESTS ?= -n $(WORKERS) -m "not exhaustive and not install"
# Without cached bytecode, every process that a test starts compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-quick test test-all test-install test-lowest test-newer-python docs lint format
.PHONY: install install-isolated install-peers benchmarks

demo: $(BUILT)
	rm -rf runs/demo
	$(BIN)/thinwire train --out runs/demo
	$(BIN)/thinwire sample runs/demo --prompt "The class"

test-quick: $(INSTALLED)
	$(BIN)/pytest -n 2 -m "not slow and not exhaustive and not install" --quick

test: $(INSTALLED) $(ISOLATED)/.installed
	$(BIN)/pytest $(TESTS)

# Also the remaining points of large matrices, and a new interpreter for every program that a test starts.
test-all: $(INSTALLED) $(ISOLATED)/.installed
	$(BIN)/pytest -n 2 -m "not install" --new-interpreters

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
	for platform in win32 darwin; do \
		$(BIN)/mypy --platform $$platform --cache-dir .mypy_cache/$$platform --follow-imports=skip \
			src/thinwire/_utils/system.py || exit; \
	done
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

install: $(INSTALLED)

install-isolated: $(ISOLATED)/.installed

install-peers: $(INSTALLED)
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet -r benchmarks/requirements.txt

# The figures of docs/reference/benchmarks.md, in runs/benchmarks. It needs root and a quiet machine.
benchmarks: install-peers
	$(BIN)/python benchmarks/measure.py

# The package alone.
$(BUILT): $(RECIPE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

$(INSTALLED): $(BUILT)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

# DeepSpeed and ColossalAI. Only their own tests put this folder on the path: see requirements-isolated.txt.
$(ISOLATED)/.installed: requirements-isolated.txt | $(INSTALLED)
	rm -rf $(ISOLATED)
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-deps --target $(ISOLATED) --requirement $<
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
