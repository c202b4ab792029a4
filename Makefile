# Each target does its own set-up, in .venv.
PYTHON ?= python3
# The tests need a CUDA build of torch, but no GPU.
TORCH ?= torch==2.14.1
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# USE_UV=1 sets up a minute or two sooner. It is not the default, because uv ignores pip's configuration.
WITH_UV := $(PIP) uv && $(BIN)/uv pip install --quiet --python .venv --editable ".[dev]"

CLANG_FORMAT ?= clang-format-14
PRETTIER ?= npx --yes prettier@3.10.3
NATIVE = $(shell git ls-files '*.c' '*.cpp' '*.h')
WEB = $(shell git ls-files '*.js')

.PHONY: demo test test-slow lint format benchmark matrix release-checks

demo: .venv/installed
	$(BIN)/gpuviz demo

test: .venv/installed .venv/browser
	$(BIN)/pytest -n 3 $(PYTEST_ARGS)

test-slow: .venv/trainers .venv/browser
	$(BIN)/pytest -n 2 -m "slow and not release" $(PYTEST_ARGS)

lint: .venv/installed .venv/formatters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(CLANG_FORMAT) --dry-run --Werror $(NATIVE)
	@$(PRETTIER) --check $(WEB)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed .venv/formatters
	$(BIN)/ruff format .
	@$(CLANG_FORMAT) -i $(NATIVE)
	@$(PRETTIER) --log-level warn --write $(WEB)

benchmark: .venv/installed
	$(BIN)/python benchmarks/overhead.py

matrix: .venv/installed
	$(PIP) uv
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/matrix.py $(VERSIONS)

# The front ends' checks also need npm, firefox and geckodriver on the PATH.
release-checks: .venv/trainers .venv/browser
	$(PIP) uv selenium
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -m release $(PYTEST_ARGS)

.venv/installed: pyproject.toml CMakeLists.txt $(wildcard gpuviz/core/*.h gpuviz/core/*.cpp gpuviz/trials/diversion/*.[ch])
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -c "import torch" 2>/dev/null || $(PIP) --no-compile "$(TORCH)"
	$(if $(USE_UV),$(WITH_UV) || )$(PIP) --editable ".[dev]"
	touch $@

.venv/trainers: .venv/installed
	$(if $(USE_UV),$(BIN)/uv pip install --quiet --python .venv --editable ".[trainers]" || )$(PIP) --editable ".[trainers]"
	touch $@

.venv/formatters: | .venv/installed
	command -v $(CLANG_FORMAT) >/dev/null || { apt-get update -qq && apt-get install -y -qq clang-format-14; } >/dev/null
	command -v npx >/dev/null || { apt-get update -qq && apt-get install -y -qq npm; } >/dev/null
	touch $@

# Without a browser the browser tests are skipped, or fail under CI=true.
.venv/browser: | .venv/installed
	-{ test -n "$$CHROMIUM" || command -v chromium || command -v chromium-browser \
	  || { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -y -qq chromium; } \
	  || $(BIN)/playwright install chromium; } >/dev/null && touch $@
